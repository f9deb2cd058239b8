//! The options of every command that talks to a cluster.

use std::path::PathBuf;
use std::time::Duration;

use millrace_client::{Client, Tls};
use millrace_security::Secret;

use crate::usage::Usage;

/// A password has no flag, which other users of the machine could see.
const PASSWORD: &str = "MILLRACE_PASSWORD";
/// The variables that stand for these options, and for no setting of a node.
pub const VARIABLES: [&str; 6] = [
    "MILLRACE_SERVERS",
    "MILLRACE_TLS",
    "MILLRACE_TLS_CA",
    "MILLRACE_USER",
    PASSWORD,
    "MILLRACE_PASSWORD_FILE",
];

/// Where a cluster is, and how to talk to it.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// Nodes to connect to; any live one will do
    #[arg(long, global = true, env = "MILLRACE_SERVERS")]
    #[arg(value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:7400", value_delimiter = ',', value_parser = server)]
    pub servers: Vec<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// How long each request may take, with its retries
    #[arg(long, global = true, default_value = "30s", value_name = "DURATION", value_parser = timeout)]
    pub timeout: Duration,
    /// Use TLS, and trust the CAs that this system does
    #[arg(long, global = true, env = "MILLRACE_TLS", value_parser = clap::builder::BoolishValueParser::new())]
    pub tls: bool,
    /// Use TLS, and trust only the CAs in this file
    #[arg(long, global = true, env = "MILLRACE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Log in as this user, with the password in MILLRACE_PASSWORD or --password-file
    #[arg(long, global = true, env = "MILLRACE_USER", value_name = "NAME")]
    pub user: Option<String>,
    /// A file whose one line is that user's password
    #[arg(long, global = true, env = "MILLRACE_PASSWORD_FILE")]
    #[arg(value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Send passwords to other hosts without TLS, on a network that you trust
    #[arg(long, global = true, env = "MILLRACE_ALLOW_PLAINTEXT_PASSWORDS", value_parser = clap::builder::BoolishValueParser::new())]
    pub allow_plaintext_passwords: bool,
}

impl ClientArgs {
    /// A client with these options.
    pub fn client(&self) -> Result<Client, Usage> {
        let client = self.anonymous_client()?;
        let Some(user) = &self.user else {
            return Ok(client);
        };
        self.check_password_routes()?;
        let password = match (&self.password_file, std::env::var(PASSWORD)) {
            (Some(path), _) => Secret::read(path),
            (None, Ok(text)) => {
                Secret::from_line(&text).map_err(|fault| format!("in {PASSWORD}, {fault}"))
            }
            (None, Err(_)) => Err(format!(
                "--user needs a password; set {PASSWORD}, or give --password-file"
            )),
        };
        Ok(client.with_login(user, password.map_err(Usage)?.expose()))
    }

    /// A client with these options, which also tries the nodes at `others`. It leaves out an empty address, and one that
    /// the password may not go to.
    pub fn client_knowing(&self, others: impl Iterator<Item = String>) -> Result<Client, Usage> {
        let client = self.anonymous_client()?;
        let is_safe = |address: &str| self.user.is_none() || client.may_send_password_to(address);
        let others = others.filter(|address| !address.is_empty() && is_safe(address));
        self.at(self.servers.iter().cloned().chain(others).collect())
            .client()
    }

    /// Refuses to go on if a password would reach one of the servers in the clear.
    pub fn check_password_routes(&self) -> Result<(), Usage> {
        let client = self.anonymous_client()?;
        let is_exposed = |server: &&String| !client.may_send_password_to(server);
        match self.servers.iter().find(is_exposed) {
            None => Ok(()),
            Some(server) => Err(Usage(format!(
                "{server} is not on loopback, and a password would be sent to it in the clear; use TLS with --tls-ca or --tls, or on a network that you trust, give --allow-plaintext-passwords"
            ))),
        }
    }

    fn anonymous_client(&self) -> Result<Client, Usage> {
        let mut client = Client::new(&self.servers).with_timeout(self.timeout);
        if let Some(path) = &self.tls_ca {
            let pem = millrace_security::read_text(path).map_err(|it| it.to_string());
            let tls = pem.and_then(|pem| Tls::ca(&pem).map_err(|it| it.to_string()));
            client = client.with_tls(tls.map_err(|fault| {
                Usage(format!("--tls-ca cannot be {}: {fault}", path.display()))
            })?);
        } else if self.tls {
            client = client.with_tls(Tls::system_roots());
        }
        if self.allow_plaintext_passwords {
            client = client.with_plaintext_passwords();
        }
        Ok(client)
    }

    /// The same options, for other nodes of the cluster.
    pub fn at(&self, servers: Vec<String>) -> Self {
        Self {
            servers,
            ..self.clone()
        }
    }
}

fn server(text: &str) -> Result<String, millrace_client::Error> {
    Client::check_address(text.trim())?;
    Ok(text.trim().to_owned())
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).ok();
    timeout
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| "give a time above zero with its unit, such as 500ms or 30s".to_owned())
}
