//! `millrace serve`: reads a node's settings, and runs it until it is told to stop.

mod logs;
mod restart;

use std::ffi::OsString;
use std::path::PathBuf;

use millrace_node::{AdminLogin, BadSetting, ClusterFolder, Config, Sources};
use tokio::signal::unix::{SignalKind, signal};

use crate::client_args::{self, ClientArgs};
use crate::heap::Trimmer;
use crate::runtime::block_on;
pub use logs::is_json as logs_json;

const EXAMPLE: &str = "Every flag is also a setting, and docs/configuration.md lists the others. A flag beats --set, which
beats a MILLRACE_* variable, which beats the file.

Example, a cluster of one:
  millrace serve --node-id 1 --data-dir ./node-1";

/// Run one node
#[derive(clap::Args)]
#[command(after_help = EXAMPLE, next_help_heading = "Node options")]
pub struct Args {
    /// This node's id, for as long as its data folder lasts [default: 1 in a cluster of one]
    #[arg(long, value_name = "ID")]
    node_id: Option<String>,
    /// Where the node keeps everything
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// For gRPC clients [default: 127.0.0.1:7400]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// For other nodes [default: 127.0.0.1:7500]
    #[arg(long, value_name = "HOST:PORT")]
    peer_listen: Option<String>,
    /// Every founding node's peer address, the same line on each [default: a cluster of one]
    #[arg(long, value_name = "ID=HOST:PORT,...")]
    peers: Option<String>,
    /// The peer address of any node of a running cluster, to be added to it
    #[arg(long, value_name = "HOST:PORT")]
    join: Option<String>,
    /// Where other nodes reach this one, if --peers does not say and it is not at --peer-listen
    #[arg(long, value_name = "HOST:PORT")]
    peer_advertise: Option<String>,
    /// The rack or zone that this node is in. A partition's replicas go to different ones
    #[arg(long, value_name = "NAME")]
    rack: Option<String>,
    /// Where gRPC clients reach this node, if not at --listen
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// For Kafka clients. Give several as inside=HOST:PORT,outside=HOST:PORT, or none [default: 127.0.0.1:9092]
    #[arg(long, value_name = "HOST:PORT")]
    kafka_listen: Option<String>,
    /// Where Kafka clients reach this node, if not at --kafka-listen. Name the listener if there are several
    #[arg(long, value_name = "HOST:PORT")]
    kafka_advertise: Option<String>,
    /// For health checks, metrics and the web console, or none [default: 127.0.0.1:7600]
    #[arg(long, value_name = "HOST:PORT")]
    http_listen: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", env = "MILLRACE_CONFIG")]
    config: Option<PathBuf>,
    /// One setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Stop when standard input closes, so as not to outlive a parent process
    #[arg(long, hide = true)]
    stop_with_stdin: bool,
}

impl Args {
    fn config(self) -> Result<Config, BadSetting> {
        let mut sources = Sources::default();
        self.config.map_or(Ok(()), |path| sources.add_file(&path))?;
        sources.add_environment(node_variables())?;
        sources.add_assignments(&self.set)?;
        sources.add_flags([
            ("--node-id", self.node_id),
            ("--data-dir", self.data_dir),
            ("--listen", self.listen),
            ("--peer-listen", self.peer_listen),
            ("--peers", self.peers),
            ("--join", self.join),
            ("--peer-advertise", self.peer_advertise),
            ("--rack", self.rack),
            ("--advertise", self.advertise),
            ("--kafka-listen", self.kafka_listen),
            ("--kafka-advertise", self.kafka_advertise),
            ("--http-listen", self.http_listen),
        ])?;
        Config::read(sources)
    }
}

/// `options`, with the TLS settings and admin login that child nodes inherit from this process's environment.
pub fn inherited_admin(options: ClientArgs) -> Result<ClientArgs, BadSetting> {
    let mut sources = Sources::default();
    if let Some(path) = std::env::var_os("MILLRACE_CONFIG") {
        sources.add_file(path.as_ref())?;
    }
    sources.add_environment(node_variables())?;
    let admin = AdminLogin::read(sources)?;
    Ok(ClientArgs {
        tls: admin.has_tls,
        tls_ca: admin.ca,
        user: admin.user.map(Into::into),
        password_file: admin.password_file,
        ..options
    })
}

/// The environment, without the variables that stand for options and for no setting.
fn node_variables() -> impl Iterator<Item = (OsString, OsString)> {
    let is_option =
        |name: &str| name == "MILLRACE_CONFIG" || client_args::VARIABLES.contains(&name);
    std::env::vars_os().filter(move |(name, _)| !name.to_str().is_some_and(is_option))
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let stop_with_stdin = args.stop_with_stdin;
    let config = args.config()?;
    // Decided now, because another node may have removed half of the folder by the end.
    let parent = config.data_dir().parent().filter(|_| stop_with_stdin);
    let throwaway = parent
        .filter(|it| ClusterFolder::is_throwaway(it))
        .map(PathBuf::from);
    logs::begin(config.log_level, config.logs_json);

    // Find the program now, because its file may have been replaced by the time of a restart.
    let program = std::env::current_exe()?;
    let ended = block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let stop = async {
            let mut stdin = tokio::io::stdin();
            let mut sink = tokio::io::sink();
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                _ = tokio::io::copy(&mut stdin, &mut sink), if stop_with_stdin => {}
            }
        };
        let mut trimmer = Trimmer::new();
        millrace_node::run(config, stop, move |bytes| trimmer.observe(bytes)).await
    });
    // A parent that was killed could not remove its temporary folder.
    if let Some(dir) = throwaway {
        ClusterFolder::remove_unless_locked(&dir);
    }
    ended.map_err(|failure| restart::if_it_helps(&program, failure))
}
