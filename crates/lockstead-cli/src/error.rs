//! How a command ends badly: its message and its exit code.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use lockstead::{Error, ErrorKind, Remedy, json};

pub const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 usage, 75 lock busy or wait timed out, \
    76 lock lost or fence refused. `run` commands otherwise pass on their child's code.";

pub type CommandResult<T = ()> = Result<T, CommandError>;

#[derive(Debug)]
pub struct CommandError {
    code: u8,
    is_interrupt: bool,
    /// What kind of failure it is and what to say, unless there is nothing to say.
    message: Option<(String, String)>,
}

impl CommandError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { code: 1, is_interrupt: false, message: Some(("Failed".into(), message.into())) }
    }

    /// An exit code alone, such as a child's.
    pub fn silent(code: u8) -> Self {
        Self { code, is_interrupt: false, message: None }
    }

    /// Ends the process by SIGINT, which is how a shell knows to stop its script as well.
    pub fn interrupted() -> Self {
        Self { is_interrupt: true, ..Self::silent(130) }
    }

    /// The same ending, with something to say.
    pub fn saying(self, message: impl Into<String>) -> Self {
        Self { message: Self::new(message).message, ..self }
    }

    pub fn with_code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    pub fn into_message(self) -> String {
        self.message.map(|(_, message)| message).unwrap_or_default()
    }

    pub fn report(self, is_json: bool) -> ExitCode {
        if let Some((kind, message)) = self.message {
            let line = if is_json {
                json!({ "error": message, "kind": kind }).to_string()
            } else {
                format!("error: {message}")
            };
            let _ = writeln!(io::stderr(), "{line}");
        }
        if self.is_interrupt {
            let _ = signal_hook::low_level::emulate_default_handler(signal_hook::consts::SIGINT);
        }
        self.code.into()
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Busy => 75,
            ErrorKind::LockLost => 76,
            _ => 1,
        };
        Self {
            code,
            is_interrupt: false,
            message: Some((format!("{:?}", error.kind()), with_hint(&error))),
        }
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// An error's message, with the flag that gets past it.
pub fn with_hint(error: &Error) -> String {
    let hint = match error.remedy() {
        None | Some(Remedy::UsePrimary) => return error.to_string(),
        Some(Remedy::NameManifest) => "write lockstead.toml, or name another file with --manifest",
        Some(Remedy::Replace) => "--replace overwrites or deletes what is in the way",
        Some(Remedy::ResolveConflicts) => "choose --on-conflict skip or replace",
        Some(Remedy::Rejoin) => {
            "--rejoin keeps a backup of this store and starts again from the source"
        }
        Some(Remedy::DropInUse) => "--force drops it all the same",
        Some(Remedy::UseTls) => "pass --tls-cert and --tls-key, or --behind-tls-proxy",
    };
    match error.to_string().split_once('\n') {
        Some((cause, rest)) => format!("{cause}; {hint}\n{rest}"),
        None => format!("{error}; {hint}"),
    }
}
