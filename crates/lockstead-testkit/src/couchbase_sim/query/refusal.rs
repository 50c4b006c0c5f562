//! The query service's errors. Their codes and shapes are the server's, and so are the phrases by
//! which clients tell them apart.

use std::fmt::Display;

use serde_json::{Value, json};

#[derive(Debug)]
pub(super) struct Refusal {
    code: u32,
    message: String,
    detail: Option<Value>,
}

impl Refusal {
    pub(super) fn new(code: u32, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), detail: None }
    }

    pub(super) fn with_detail(self, detail: Value) -> Self {
        Self { detail: Some(detail), ..self }
    }

    pub(super) fn syntax(fault: impl Display) -> Self {
        Self::new(3000, format!("syntax error: {fault}"))
    }

    pub(super) fn unreachable_data() -> Self {
        Self::new(12008, "Error performing bulk get operation - cause: connection refused")
    }

    /// Adds the transaction library's verdict: whether a new attempt could succeed, and why not.
    pub(super) fn with_verdict(self, retry: bool, cause: Value) -> Self {
        self.with_detail(
            json!({"cause": cause, "raise": "failed", "retry": retry, "rollback": false}),
        )
    }

    pub(super) fn http_status(&self) -> u16 {
        match self.code {
            13014 => 401,
            4000 => 404,
            4300 => 409,
            ..=3000 => 400,
            _ => 500,
        }
    }

    pub(super) fn into_json(self) -> Value {
        let mut error = json!({"code": self.code, "msg": self.message});
        if let Some(detail) = self.detail {
            let is_of_transaction = (17000..18000).contains(&self.code);
            error[if is_of_transaction { "cause" } else { "reason" }] = detail;
        }
        error
    }
}
