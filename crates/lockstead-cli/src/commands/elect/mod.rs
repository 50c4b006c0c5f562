//! `lockstead elect`.

mod kubernetes;
mod run;
mod who;

use crate::{
    context::Options,
    error::CommandResult,
    global_options::{Global, Ignored},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command only while leader, and again in each later term, until it exits by itself
    Run(run::Args),
    /// Show who leads
    Who(who::Args),
}

impl Command {
    pub fn ignores(&self, options: &Options) -> Ignored {
        use Global::{Env, Manifest, Store};
        let only_the_lease = "with --kubernetes it reads only the Lease";
        match self {
            Self::Run(args) if args.kubernetes.is_used() && options.store.is_none() => {
                Ignored::new(&[Manifest], "with --kubernetes and without --store it opens no store")
            }
            Self::Who(args) if args.kubernetes.has_own_name() => {
                Ignored::flags(&[Store, Manifest, Env], only_the_lease)
            }
            Self::Who(args) if args.kubernetes.is_used() => {
                Ignored::flags(&[Store, Manifest], only_the_lease)
            }
            _ => Ignored::NONE,
        }
    }

    pub async fn run(self, options: Options) -> CommandResult {
        match self {
            Self::Run(args) => args.run(options).await,
            Self::Who(args) => args.run(options).await,
        }
    }
}
