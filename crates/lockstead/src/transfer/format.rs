//! Telling what kind of file an import was given. It goes by content, so that a pipe works too.

use std::{
    fmt,
    io::{self, Cursor, Read},
};

use flate2::read::MultiGzDecoder;
use lockstead_core::{Error, Result, Split};

use super::{dump, reader::JsonReader};
use crate::text::decoded;

/// Enough to recognise any format.
const SAMPLE_BYTES: usize = 4096;

const GZIP: &[u8] = b"\x1f\x8b\x08";

/// Formats that hold documents or tables and that `infer` does not know, by how they start.
const OTHER_FORMATS: [(&[u8], &str); 4] = [
    (b"\x6d\xe2\x99\x81", "a `mongodump --archive`; dump to a folder, and import each .bson file"),
    (b"PAR1", "Parquet"),
    (b"Obj\x01", "Avro"),
    (
        b"SQLite format 3\0",
        "a SQLite database; if it is a Lockstead store, use `copy` or `restore`",
    ),
];

type Input = Box<dyn Read>;

/// Where a document is in its file.
#[derive(Clone, Copy)]
pub(super) enum FilePosition {
    Line(u64),
    Number(u64),
}

impl fmt::Display for FilePosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Number(number) => write!(f, "document {number}"),
        }
    }
}

/// The documents of a file.
pub(super) enum ImportFile {
    Json(JsonReader<Input>),
    Bson { input: io::BufReader<Input>, count: u64 },
}

#[derive(Debug, PartialEq)]
enum FileFormat {
    Json,
    Bson,
    Gzip,
    Other(String),
}

pub(super) fn unreadable(error: io::Error) -> Error {
    Error::invalid(format!("cannot read the input: {error}"))
}

impl ImportFile {
    pub(super) fn open(input: impl Read + 'static) -> Result<Self> {
        let (mut format, mut input) = recognise(Box::new(input))?;
        if format == FileFormat::Gzip {
            (format, input) = recognise(Box::new(MultiGzDecoder::new(input)))?;
        }
        let name = match format {
            FileFormat::Json => return Ok(Self::Json(JsonReader::new(Box::new(decoded(input))))),
            FileFormat::Bson => {
                return Ok(Self::Bson { input: io::BufReader::new(input), count: 0 });
            }
            FileFormat::Gzip => "gzip inside gzip".to_owned(),
            FileFormat::Other(name) => name,
        };
        Err(Error::invalid(format!(
            "an import takes JSON or BSON, plain or in gzip, and this is {name}"
        )))
    }

    pub(super) fn next(&mut self) -> Result<Option<(FilePosition, Split)>> {
        match self {
            Self::Json(reader) => {
                Ok(reader.next()?.map(|(line, next)| (FilePosition::Line(line), next)))
            }
            Self::Bson { input, count } => {
                *count += 1;
                let place = FilePosition::Number(*count);
                let next = dump::next(input).map_err(|error| error.context(place))?;
                Ok(next.map(|next| (place, next)))
            }
        }
    }
}

/// The format of an input, and the whole input again.
fn recognise(mut input: Input) -> Result<(FileFormat, Input)> {
    let mut start = Vec::new();
    let mut read_to = |start: &mut Vec<u8>, length: usize| {
        let lacking = length.saturating_sub(start.len()) as u64;
        input.by_ref().take(lacking).read_to_end(start).map_err(unreadable)
    };
    read_to(&mut start, SAMPLE_BYTES)?;
    // BSON starts with a length, which may look like anything else's start.
    if let Some(length) = dump::declared_length(&start) {
        read_to(&mut start, length)?;
    }
    Ok((format_of(&start), Box::new(Cursor::new(start).chain(input))))
}

fn format_of(start: &[u8]) -> FileFormat {
    if dump::starts_with_document(start) {
        return FileFormat::Bson;
    }
    if start.starts_with(GZIP) {
        return FileFormat::Gzip;
    }
    let sample = &start[..start.len().min(SAMPLE_BYTES)];
    let mut text = Vec::new();
    let _ = decoded(sample).read_to_end(&mut text);
    let is_text = !text.contains(&0);
    if is_text && matches!(text.trim_ascii_start().first(), None | Some(b'{' | b'[')) {
        return FileFormat::Json;
    }
    let listed = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic));
    let name = match (listed, infer::get(sample)) {
        (Some((_, name)), _) => (*name).to_owned(),
        (None, Some(kind)) => format!("a .{} file ({})", kind.extension(), kind.mime_type()),
        _ if is_text => return text_format(&String::from_utf8_lossy(&text)),
        _ if matches!(
            start,
            [b'{' | b'[', 0, 1..=255, 0, _, 0, ..] | [0, b'{' | b'[', 0, 1..=255, ..]
        ) =>
        {
            "UTF-16 without a byte-order mark; save it as UTF-8".to_owned()
        }
        // Its reader says where it is broken.
        _ if dump::declared_length(start).is_some() => return FileFormat::Bson,
        _ => "binary data of an unknown kind".to_owned(),
    };
    FileFormat::Other(name)
}

/// Text that looks like nothing else goes to the JSON reader, which says where it is wrong.
fn text_format(text: &str) -> FileFormat {
    let line = text.trim_start().lines().next().unwrap_or_default();
    let name = match line {
        _ if line.contains('{') => return FileFormat::Json,
        _ if line.starts_with('<') => "XML",
        _ if line.starts_with("---") || line.starts_with("- ") => "YAML",
        _ if line.contains('\t') => "TSV",
        _ if line.contains([',', ';']) => "CSV",
        _ if line.contains(": ") => "YAML",
        _ => return FileFormat::Json,
    };
    FileFormat::Other(name.to_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use bson::{doc, rawdoc};
    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn read(file: Vec<u8>) -> Result<Vec<String>> {
        let mut source = ImportFile::open(Cursor::new(file))?;
        let bodies = std::iter::from_fn(|| source.next().transpose());
        bodies.map(|next| Ok(next?.1.body.as_str().to_owned())).collect()
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn json_and_bson_give_the_same_documents_plain_or_in_gzip() {
        let line = r#"{"n":{"$numberLong":"1"},"at":[{"$date":"1970-01-01T00:00:00Z"}]}"#;
        let bson = doc! { "n": 1_i64, "at": [bson::DateTime::from_millis(0)] }.to_vec().unwrap();
        for one in [line.as_bytes(), &bson] {
            for file in [one.repeat(2), gzip(&one.repeat(2)), gzip(one).repeat(2)] {
                assert_eq!(read(file).unwrap(), [line; 2]);
            }
        }
    }

    #[test]
    fn bson_is_recognised_whatever_its_length_looks_like() {
        for length in [usize::from(b'{'), 0xfeff, 0x08_8b1f] {
            let file = doc! { "a": "x".repeat(length - 13) }.to_vec().unwrap();
            assert_eq!((file.len(), format_of(&file)), (length, FileFormat::Bson));
        }
    }

    #[test]
    fn what_cannot_be_imported_is_named() {
        let whole = doc! { "a": 1 }.to_vec().unwrap();
        let zipped = gzip(&b"{}".repeat(9000));
        let deep = (0..200).fold(doc! {}, |inner, _| doc! { "a": inner }).to_vec().unwrap();
        for (file, expected) in [
            (b"name,abv\nNight,7\n".to_vec(), "this is CSV"),
            (gzip(b"name\tabv\n"), "this is TSV"),
            (b"<beers/>".to_vec(), "this is XML"),
            (b"\x28\xb5\x2f\xfd\0\0\0\0".to_vec(), "a .zst file"),
            (b"PK\x03\x04\x14\0\0\0".to_vec(), "a .zip file"),
            (b"\x6d\xe2\x99\x81\0\0".to_vec(), "mongodump --archive"),
            ("{\"a\":1}".encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
            ([&whole, &whole[..8]].concat(), "document 2: broken BSON: the file ends inside"),
            (whole[..8].to_vec(), "document 1: broken BSON"),
            (rawdoc! { "a": 1, "a": 2 }.into_bytes(), "appears twice"),
            (deep, "nest deeper"),
            (zipped[..zipped.len() - 4].to_vec(), "cannot read the input"),
        ] {
            let message = read(file).unwrap_err().to_string();
            assert!(message.contains(expected), "{expected}: {message}");
        }
    }
}
