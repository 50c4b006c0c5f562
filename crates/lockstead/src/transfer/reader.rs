//! Splits a JSON array, or JSON values one after another, into documents with their line numbers.

use std::io::Read;

use lockstead_core::{Body, Error, Result, Split, value::MAX_DEPTH};
use serde_json::Deserializer;

const CHUNK_BYTES: usize = 256 << 10;

/// The most text that one document may take up in a file, indentation and all.
const MAX_TEXT_BYTES: usize = 4 * Body::MAX_BYTES;

#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    /// A document or an array of them, outside any array.
    Anything,
    FirstElement,
    Element,
    Separator,
}

pub(super) struct JsonReader<R> {
    input: R,
    buffer: Vec<u8>,
    start: usize,
    line: u64,
    column: usize,
    expecting: Expecting,
}

impl<R: Read> JsonReader<R> {
    pub(super) fn new(input: R) -> Self {
        Self {
            input,
            buffer: Vec::new(),
            start: 0,
            line: 1,
            column: 0,
            expecting: Expecting::Anything,
        }
    }

    /// The next document and the line that it starts on.
    pub(super) fn next(&mut self) -> Result<Option<(u64, Split)>> {
        use Expecting::{Anything, Element, FirstElement, Separator};
        loop {
            self.expecting = match (self.expecting, self.peek()?) {
                (Anything, None) => return Ok(None),
                (_, None) => return Err(self.fault("the file ends before the array's closing `]`")),
                (Anything, Some(b'[')) => FirstElement,
                (FirstElement | Separator, Some(b']')) => Anything,
                (Separator, Some(b',')) => Element,
                (Separator, Some(_)) => {
                    return Err(self.fault("expected `,` or `]` after a document"));
                }
                (Element, Some(b']')) => {
                    return Err(self.fault("a comma before the closing `]` is not valid JSON"));
                }
                (Anything, Some(b',')) => {
                    return Err(
                        self.fault("documents separated by commas need `[` and `]` around them")
                    );
                }
                (state, Some(b'{')) => {
                    self.expecting = if state == Anything { Anything } else { Separator };
                    return Ok(Some((self.line, self.document()?)));
                }
                (_, Some(_)) => {
                    return Err(self
                        .fault("expected a document, which is a JSON object and starts with `{`"));
                }
            };
            self.consume(1);
        }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let rest = &self.buffer[self.start..];
            self.consume(rest.len() - rest.trim_ascii_start().len());
            let next = self.buffer.get(self.start).copied();
            if next.is_some() || !self.fill()? {
                return Ok(next);
            }
        }
    }

    fn document(&mut self) -> Result<Split> {
        loop {
            let (value, length) = {
                let mut values =
                    Deserializer::from_slice(&self.buffer[self.start..]).into_iter::<Split>();
                (values.next(), values.byte_offset())
            };
            match value {
                Some(Ok(value)) => {
                    self.consume(length);
                    return Ok(value);
                }
                Some(Err(error)) if !error.is_eof() => return Err(self.syntax_error(&error)),
                _ if self.buffer.len() - self.start > MAX_TEXT_BYTES => {
                    return Err(Body::too_large().context(format!("line {}", self.line)));
                }
                _ if self.fill()? => {}
                _ => return Err(self.fault("the file ends inside the document that starts here")),
            }
        }
    }

    /// Reads more, at least doubling what is buffered so that a large document is not parsed over
    /// and over. False at the end of the input.
    fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let wanted = self.buffer.len().max(CHUNK_BYTES).min(MAX_TEXT_BYTES + 1 - self.buffer.len());
        let read = self.input.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
        Ok(read.map_err(super::format::unreadable)? > 0)
    }

    fn consume(&mut self, length: usize) {
        let consumed = &self.buffer[self.start..self.start + length];
        self.line += consumed.iter().filter(|byte| **byte == b'\n').count() as u64;
        self.column =
            consumed.iter().rev().position(|byte| *byte == b'\n').unwrap_or(self.column + length);
        self.start += length;
    }

    fn fault(&self, fault: &str) -> Error {
        Error::invalid(format!("line {}, column {}: {fault}", self.line, self.column + 1))
    }

    /// Whether the line of an error has a value such as `ObjectId("…")`.
    fn has_shell_syntax(&self, error: &serde_json::Error) -> bool {
        let mut lines = self.buffer[self.start..].split(|byte| *byte == b'\n');
        let line = lines.nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let rest = String::from_utf8_lossy(&rest[..rest.len().min(40)]);
        error.is_syntax()
            && ["ObjectId(", "ISODate(", "NumberLong(", "NumberInt("]
                .iter()
                .any(|call| rest.contains(call))
    }

    fn syntax_error(&self, error: &serde_json::Error) -> Error {
        let message = error.to_string();
        let fault = match message.rsplit_once(" at line ").map_or(&*message, |(fault, _)| fault) {
            "recursion limit exceeded" => {
                format!("values nest deeper than the limit of {MAX_DEPTH} levels")
            }
            "invalid unicode code point" => {
                "the text is not valid UTF-8; save the file as UTF-8".to_owned()
            }
            _ if self.has_shell_syntax(error) => {
                "this is the mongo shell's syntax, and not JSON; export with mongoexport".to_owned()
            }
            fault if error.is_data() => fault.to_owned(),
            fault => format!("broken JSON: {fault}"),
        };
        Error::invalid(match error.line() as u64 {
            1 => format!("line {}, column {}: {fault}", self.line, self.column + error.column()),
            later => format!(
                "line {}, column {}: {fault} (in the document from line {})",
                self.line + later - 1,
                error.column(),
                self.line
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::text::decoded;

    fn read(bytes: &[u8]) -> Result<Vec<(u64, Value)>> {
        let mut reader = JsonReader::new(decoded(bytes));
        let json = |(line, document): (u64, Split)| (line, document.body.json().unwrap().clone());
        std::iter::from_fn(|| reader.next().transpose()).map(|next| next.map(json)).collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_documents() {
        let utf16: Vec<u8> =
            "\u{feff}{\"a\":\"é\"}\r\n{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            "{\"a\":\"é\"}\n{}\n",
            "\u{feff}{\"a\":\"é\"}\r\n\r\n  \r\n{}",
            "[\n {\n  \"a\": \"é\"\n },\n {}\n]\n",
            "[{\"a\":\"é\"}][][{}]",
        ];
        for file in texts.iter().map(|text| text.as_bytes()).chain([&*utf16]) {
            let documents: Vec<_> =
                read(file).unwrap().into_iter().map(|(_, document)| document).collect();
            assert_eq!(documents, [json!({"a": "é"}), json!({})]);
        }
    }

    #[test]
    fn a_document_may_straddle_any_chunk_boundary() {
        let line = "{\"n\":-1.5e+3,\"s\":\"é\\u00e9\\ud83c\\udf7a\",\"t\":true}";
        for cut in 0..line.len() {
            let file = format!("{}{line}", "\n".repeat(CHUNK_BYTES - cut));
            let expected =
                ((CHUNK_BYTES - cut + 1) as u64, json!({"n": -1500.0, "s": "éé🍺", "t": true}));
            assert_eq!(read(file.as_bytes()).unwrap(), [expected]);
        }
    }

    #[test]
    fn broken_json_is_reported_where_it_breaks() {
        let deep = format!("{{}}\n{{\"a\":{}", "[".repeat(200));
        for (file, expected) in [
            (&b"{}\n  {\"a\":1,}"[..], "line 2, column 10: broken JSON: trailing comma"),
            (
                b"{\"a\":1\n{}",
                "line 2, column 1: broken JSON: expected `,` or `}` (in the document from line 1)",
            ),
            (b"[{},\n{}", "line 2, column 3: the file ends before"),
            (b"{}\n{\"a\":\"x", "line 2, column 1: the file ends inside"),
            (b"{\"_id\": ObjectId(\"5\")}", "line 1, column 9: this is the mongo shell's syntax"),
            (b"[{},\n5]", "line 2, column 1: expected a document"),
            (b"{},\n{}", "line 1, column 3: documents separated by commas"),
            (b"{\"a\":\"\xe9\"}", "not valid UTF-8"),
            (deep.as_bytes(), "nest deeper than the limit"),
        ] {
            let message = read(file).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
