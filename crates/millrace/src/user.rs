//! `millrace user`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytes;
use millrace_security::Secret;
use serde_json::json;

use crate::client_args::ClientArgs;
use crate::terminal::{self, confirm};

/// More than any password has.
const MAX_INPUT_BYTES: u64 = 4096;

/// Create, list and delete users
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace user list")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Create a user, who has no rights yet. It asks for the password, or reads it from standard input
    #[command(
        after_help = "Example:\n  echo 'a long password' | millrace user create mailer --replace"
    )]
    Create {
        /// Up to 128 of the characters a-z A-Z 0-9 . _ @ -
        name: String,
        /// If the user exists, change its password, which logs it out
        #[arg(long)]
        replace: bool,
    },
    /// List the users, other than admin
    #[command(after_help = "Example:\n  millrace user list --json")]
    List,
    /// Delete a user and its grants, and end its connections
    #[command(after_help = "Example:\n  millrace user delete mailer --yes")]
    Delete {
        /// The user
        name: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    terminal::show_warnings();
    let admin = options.client()?.admin();
    let outcome = match args.verb {
        Verb::Create { name, replace } => {
            options.check_password_routes()?;
            let password = new_password()?;
            admin.create_user(&name, password.expose(), replace).await?;
            (
                json!({"name": name}),
                format!("User {name:?} can log in. Give it rights with `millrace acl grant`."),
            )
        }
        Verb::List => {
            let names = admin.list_users().await?;
            if names.is_empty() && !options.json {
                eprintln!("There are no users. Create one with `millrace user create NAME`.");
                return Ok(());
            }
            let json = names.iter().map(|name| json!({"name": name})).collect();
            (json, names.join("\n"))
        }
        Verb::Delete { name, yes } => {
            if !yes {
                confirm(&format!("delete user {name:?} and its grants"))?;
            }
            admin.delete_user(&name).await?;
            let sentence = format!("Deleted user {name:?}.");
            (json!({"name": name, "deleted": true}), sentence)
        }
    };
    Ok(terminal::print_outcome(outcome, options.json)?)
}

fn new_password() -> Result<Secret> {
    let text = if io::stdin().is_terminal() {
        let first = rpassword::prompt_password("The new password: ")?;
        ensure!(
            first == rpassword::prompt_password("Again: ")?,
            "the two differ, so nothing was changed"
        );
        first
    } else {
        io::read_to_string(DecodeReaderBytes::new(io::stdin().take(MAX_INPUT_BYTES)))
            .map_err(|cause| anyhow!("cannot read the password: {cause}; give it in UTF-8"))?
    };
    Secret::from_line(&text).map_err(|fault| anyhow!("that password will not do: {fault}"))
}
