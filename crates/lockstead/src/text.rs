//! Reading the text files that users write, and saying where one is wrong.

use std::io::Read;

use lockstead_core::suggestion;

/// A text file as UTF-8, whichever byte-order mark it starts with.
pub(crate) fn decoded(file: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

/// Turns serde's "unknown field `a`, expected `b` or `c`" into a suggestion.
pub(crate) fn reworded(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown field")) {
        Some(key) => format!("unknown key `{key}`{}", suggestion(key, quoted)),
        None => match message.rsplit_once(", expected ") {
            // serde would quote the string, which may be a URL with a password.
            Some((_, expected)) if message.starts_with("invalid type: string") => {
                format!("a string is out of place; expected {}", expected.trim_end())
            }
            _ => message.trim_end().to_owned(),
        },
    }
}
