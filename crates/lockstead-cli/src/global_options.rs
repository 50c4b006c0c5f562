//! Refusing a global option that a command would ignore. Whoever writes `--env feature restore`
//! believes that `main` is safe.

use clap::{ArgMatches, parser::ValueSource};
use lockstead::Environment;

use crate::{
    commands::Command,
    context::Options,
    error::{CommandError, CommandResult},
};

/// An option that every command parses.
#[derive(Clone, Copy, PartialEq)]
pub enum Global {
    Store,
    Manifest,
    Env,
}

impl Global {
    /// Its name as a flag, and as a variable.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Store => ("store", "LOCKSTEAD_STORE"),
            Self::Manifest => ("manifest", ""),
            Self::Env => ("env", "LOCKSTEAD_ENV"),
        }
    }
}

/// The global options that one command has no use for.
pub struct Ignored {
    options: &'static [Global],
    reason: &'static str,
    allows_variables: bool,
}

impl Ignored {
    pub const NONE: Self = Self::new(&[], "");

    pub const fn new(options: &'static [Global], reason: &'static str) -> Self {
        Self { options, reason, allows_variables: false }
    }

    /// For a command that cannot hit the wrong thing, so that a variable that was set for others may stay.
    pub const fn flags(options: &'static [Global], reason: &'static str) -> Self {
        Self { options, reason, allows_variables: true }
    }
}

pub fn refuse_ignored(command: &Command, options: &Options, matches: &ArgMatches) -> CommandResult {
    let Ignored { options: ignored, reason, allows_variables } = command.ignores(options);
    for option in ignored {
        let (flag, variable) = option.names();
        // `lock run` and its like set the variable to `main` for their commands.
        let is_default = *option == Global::Env && options.env == Environment::default();
        let (given, remedy) = match matches.value_source(flag) {
            Some(ValueSource::CommandLine) => (format!("--{flag}"), "leave it out"),
            Some(ValueSource::EnvVariable) if !allows_variables && !is_default => {
                (variable.to_owned(), "unset it")
            }
            _ => continue,
        };
        return Err(CommandError::new(format!(
            "this command would ignore {given}, since {reason}; {remedy} if that is what you want"
        )));
    }
    Ok(())
}
