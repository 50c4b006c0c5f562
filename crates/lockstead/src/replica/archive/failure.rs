//! An object store's errors as ours. Pure.
//!
//! A server's refusal may quote the request, with its key and its session token. So of a reply only
//! the status and the error's code are shown, and the original error is not kept.

use lockstead_core::{Error, ErrorKind};

/// How `object_store` begins its account of a reply. It exports no type for one.
const REPLY_STARTS: [&str; 2] =
    ["Server returned non-2xx status code: ", "Server returned error response"];

pub(super) fn describe(archive: &str, error: &object_store::Error) -> Error {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |own| own.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let cause = without_reply_body(&cause);
    let is_denied = matches!(
        error,
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. }
    ) || ["401", "403"]
        .iter()
        .any(|status| cause.starts_with(&format!("it answered {status}")));
    if is_denied {
        Error::new(ErrorKind::Denied, format!("{archive}: {cause}; check the credentials"))
    } else {
        Error::unavailable(format!("{archive}: {cause}"))
    }
}

fn without_reply_body(cause: &str) -> String {
    let Some((_, reply)) = REPLY_STARTS.iter().find_map(|start| cause.split_once(start)) else {
        return cause.to_owned();
    };
    let (status, body) = reply.split_once(':').unwrap_or((reply, ""));
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let code =
        code.map(|(code, _)| code).filter(|code| code.chars().all(|c| c.is_ascii_alphabetic()));
    let status = if status.is_empty() { "with an error" } else { status };
    match code {
        Some(code) => format!("it answered {status} ({code})"),
        None => format!("it answered {status}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_a_reply_is_shown_but_its_status_and_code() {
        let reply = "Server returned non-2xx status code: 403 Forbidden: <Error><Code>SignatureDoesNotMatch</Code>\
            <AWSAccessKeyId>AKIA1</AWSAccessKeyId><CanonicalRequest>x-amz-security-token:abc</CanonicalRequest></Error>";
        let error = object_store::Error::Generic { store: "S3", source: reply.into() };
        let message =
            "s3://b: it answered 403 Forbidden (SignatureDoesNotMatch); check the credentials";
        assert_eq!(describe("s3://b", &error), Error::new(ErrorKind::Denied, message));
        assert_eq!(
            without_reply_body("Server returned error response: abc"),
            "it answered with an error"
        );
    }
}
