//! One node on a runtime of its own, so that none of its tasks outlives it or waits behind the application's.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use millrace_node::{Config, FailedOpening, Sources, needs_reopening};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

/// A node's settings. Those that the cluster has chosen come last, and win.
#[derive(Clone, Debug)]
pub struct Settings {
    pub given: Vec<(String, String)>,
    pub chosen: Vec<(&'static str, String)>,
    pub data_dir: PathBuf,
}

impl Settings {
    pub fn config(&self) -> Result<Config> {
        let mut sources = Sources::default();
        for (name, text) in &self.given {
            sources.add_setting(name, text)?;
        }
        let data_dir = self
            .data_dir
            .to_str()
            .context("the folder's path is not UTF-8")?;
        let chosen = self
            .chosen
            .iter()
            .map(|(name, text)| (*name, text.as_str()));
        for (name, text) in chosen.chain([("data.dir", data_dir)]) {
            anyhow::ensure!(
                !sources.has(name),
                "an embedded cluster chooses {name} itself; leave that setting out"
            );
            sources.add_setting(name, text)?;
        }
        Ok(Config::read(sources)?)
    }
}

/// A running node. Dropping it stops the node, and blocks until its folder is closed.
#[derive(Debug)]
pub struct Node {
    stop: CancellationToken,
    ended: oneshot::Receiver<Result<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Node {
    pub fn start(settings: Settings) -> Result<Self> {
        let stop = CancellationToken::new();
        let stopping = stop.clone();
        let (ending, ended) = oneshot::channel();
        let thread = thread::Builder::new().name("millrace-node".into());
        let thread = thread.spawn(move || _ = ending.send(run(&settings, &stopping)))?;
        Ok(Self {
            stop,
            ended,
            thread: Some(thread),
        })
    }

    /// Resolves when the node has ended, and must not be called again after that. It is safe to cancel.
    pub async fn ended(&mut self) -> Result<()> {
        let ended = (&mut self.ended).await;
        ended.unwrap_or_else(|_| Err(anyhow!("the node has panicked")))
    }

    pub async fn stop(mut self) -> Result<()> {
        self.stop.cancel();
        self.ended().await
    }

    /// Asks the node to stop, and does not wait.
    pub fn signal_stop(&self) {
        self.stop.cancel();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop.cancel();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Opens the folder afresh after any failure that this puts right.
fn run(settings: &Settings, stop: &CancellationToken) -> Result<()> {
    let mut was_opened = true;
    loop {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.thread_name("millrace-node").enable_all().build()?;
        let running = millrace_node::run(settings.config()?, stop.cancelled(), |_| {});
        let Err(failure) = runtime.block_on(running) else {
            return Ok(());
        };
        let is_opened = !failure.is::<FailedOpening>();
        if !(needs_reopening(&failure) || !is_opened && was_opened) || stop.is_cancelled() {
            tracing::error!("{failure:#}");
            return Err(failure);
        }
        tracing::error!("{failure}; the node is starting again");
        was_opened = is_opened;
    }
}
