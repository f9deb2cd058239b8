//! A cluster, the ways to call it, and a stopwatch.

use std::cell::RefCell;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use millrace_client::{Admin, Client, NewTopic};

use crate::java::{self, succeeds};
use crate::sheet::{Interface, Sheet};
use crate::support::{Cluster, NODES, median};

/// A task that can be repeated is run this often, or until it has taken [`ENOUGH`].
const ROUNDS: usize = 9;
const ENOUGH: Duration = Duration::from_secs(1);

pub struct Bench<'a> {
    pub cluster: Cluster,
    pub client: Client,
    pub admin: Admin,
    pub dir: &'a Path,
    java: &'a RefCell<java::Client>,
    sheet: &'a Sheet,
}

/// How long some work takes.
pub async fn timed<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<Duration> {
    let started = Instant::now();
    work.await.map_err(Into::into)?;
    Ok(started.elapsed())
}

impl<'a> Bench<'a> {
    pub fn new(
        cluster: Cluster,
        java: &'a RefCell<java::Client>,
        sheet: &'a Sheet,
        dir: &'a Path,
    ) -> Self {
        let client = cluster.client().with_timeout(Duration::from_secs(300));
        Self {
            admin: client.admin(),
            client,
            cluster,
            dir,
            java,
            sheet,
        }
    }

    pub async fn create(&self, topic: &str, partitions: u32) -> Result<()> {
        let topic = NewTopic::new(topic).partitions(partitions);
        self.admin.create_topic(topic).await?;
        Ok(())
    }

    /// Notes the time that a task reports.
    pub async fn once(
        &self,
        task: &str,
        interface: Interface,
        work: impl AsyncFnMut() -> Result<Duration>,
    ) -> Result<()> {
        self.measure(task, interface, 1, work).await
    }

    /// Notes the median of the times that a task reports.
    pub async fn repeat(
        &self,
        task: &str,
        interface: Interface,
        work: impl AsyncFnMut() -> Result<Duration>,
    ) -> Result<()> {
        self.measure(task, interface, ROUNDS, work).await
    }

    async fn measure(
        &self,
        task: &str,
        interface: Interface,
        rounds: usize,
        mut work: impl AsyncFnMut() -> Result<Duration>,
    ) -> Result<()> {
        let (started, before) = (Instant::now(), self.processor_time()?);
        let mut seconds = Vec::new();
        while seconds.len() < rounds && started.elapsed() < ENOUGH {
            seconds.push(work().await?.as_secs_f64());
        }
        let used = (self.processor_time()? - before) / seconds.len() as u32;
        let time = Duration::from_secs_f64(median(seconds));
        eprintln!("{task}, {interface:?}: {time:.1?}, and {used:.1?} of the nodes' CPU");
        self.sheet.note(task, interface, time);
        Ok(())
    }

    fn processor_time(&self) -> Result<Duration> {
        let each = NODES.map(|id| self.cluster.node(id)?.processor_time());
        each.into_iter().sum()
    }

    /// Times `millrace` with these words, from its start to its end.
    pub fn cli(&self, words: &str) -> Result<Duration> {
        let mut command = self.cluster.command();
        command.args(words.split(' ')).args(["--timeout", "5m"]);
        let started = Instant::now();
        succeeds(command.current_dir(self.dir).stderr(Stdio::null()))?;
        Ok(started.elapsed())
    }

    /// Times a request on a new connection.
    pub fn http(&self, path: &str) -> Result<Duration> {
        let mut curl: Command = self.cluster.curl(NODES[0], path);
        let output = curl
            .args(["-o", "/dev/null", "-w", "%{time_total}"])
            .output()?;
        ensure!(output.status.success(), "GET {path} has failed");
        let seconds = str::from_utf8(&output.stdout)?.parse()?;
        Ok(Duration::from_secs_f64(seconds))
    }

    /// Gives an order to `Features.java`, and returns the time that it reports.
    pub fn kafka(&self, order: &str) -> Result<Duration> {
        let servers = NODES.map(|id| self.cluster.kafka_address(id)).join(",");
        let login = (self.cluster.lock())
            .map(|(ca, password)| format!("ca={} password={password}", ca.display()));
        let mut java = self.java.borrow_mut();
        let login = login.unwrap_or_default();
        java.order(&format!("{order} servers={servers} {login}"))?;
        Ok(Duration::from_secs_f64(java.answer()?.seconds))
    }
}
