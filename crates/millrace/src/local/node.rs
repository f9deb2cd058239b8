//! One `millrace serve` child process, which can be started again and cannot outlive its parent.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_node::{Addresses, ClusterFolder};
use tokio::process::{Child, ChildStdin, Command};

/// How long a node may take to stop cleanly before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
/// How much of a node's log is quoted when it fails.
const QUOTED_BYTES: u64 = 4096;
const QUOTED_LINES: usize = 5;

/// A node, running or not. Dropping it kills the process.
pub struct Node {
    pub id: u32,
    pub addresses: Addresses,
    /// Holds what the node has logged since this value was made.
    pub log: PathBuf,
    data_dir: PathBuf,
    settings: Vec<(&'static str, String)>,
    process: Option<Process>,
}

struct Process {
    child: Child,
    /// The node stops when this closes, which the kernel sees to however the parent ends. It is kept out of `child`,
    /// which would close it when waited for.
    lifeline: Option<ChildStdin>,
}

impl Node {
    /// A node that is not yet started, with its folder and its log in `dir`.
    pub(super) fn new(
        id: u32,
        addresses: Addresses,
        settings: Vec<(&'static str, String)>,
        dir: &Path,
    ) -> Result<Self> {
        let log = dir.join(format!("node-{id}.log"));
        File::create(&log).with_context(|| cannot_write(&log))?;
        Ok(Self {
            id,
            addresses,
            log,
            data_dir: ClusterFolder::node_dir(dir, id),
            settings,
            process: None,
        })
    }

    /// Starts the process, and returns its id.
    pub fn start(&mut self, program: &Path) -> Result<u32> {
        let log = File::options().append(true).create(true).open(&self.log);
        let mut child = Command::new(program)
            .args(["serve", "--stop-with-stdin"])
            .args(
                self.settings
                    .iter()
                    .map(|(name, text)| format!("--set={name}={text}")),
            )
            .arg("--data-dir")
            .arg(&self.data_dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log.with_context(|| cannot_write(&self.log))?)
            // Ctrl-C is for the parent alone, which decides when the nodes stop.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start node {} from {}", self.id, program.display()))?;
        let pid = child
            .id()
            .expect("a child has an id until it is waited for");
        let lifeline = child.stdin.take();
        self.process = Some(Process { child, lifeline });
        Ok(pid)
    }

    /// The process id, while the node runs.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref()?.child.id()
    }

    /// Resolves when the process ends, and never if it had ended already. It is safe to cancel.
    pub(super) async fn exited(&mut self) -> Result<ExitStatus> {
        let Some(process) = &mut self.process else {
            return std::future::pending().await;
        };
        let status = process.child.wait().await;
        self.process = None;
        status.with_context(|| format!("cannot wait for node {}", self.id))
    }

    /// Stops the node cleanly, or kills it if that takes too long.
    pub(super) async fn stop(&mut self) -> Result<()> {
        if let Some(process) = &mut self.process {
            process.lifeline = None;
            match tokio::time::timeout(STOP_TIMEOUT, self.exited()).await {
                Ok(status) => {
                    let status = status?;
                    if status.code().is_some_and(|code| code != 0) {
                        eprintln!("{}", self.obituary(status));
                    }
                }
                Err(_) => eprintln!(
                    "node {} did not stop within {STOP_TIMEOUT:?} and is killed; see {}",
                    self.id,
                    self.log.display()
                ),
            }
        }
        self.kill().await
    }

    /// Kills the process, and waits until it is gone.
    pub(super) async fn kill(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            let killed = process.child.kill().await;
            killed.with_context(|| format!("cannot kill node {}", self.id))?;
        }
        Ok(())
    }

    /// Says how the process ended, with the end of its log if it failed of its own accord.
    pub fn obituary(&self, status: ExitStatus) -> String {
        let mut text = format!("node {} has stopped ({status})", self.id);
        if status.code().is_some_and(|code| code != 0) {
            let tail = self.log_tail().unwrap_or_default();
            let lines: Vec<_> = tail.lines().collect();
            for line in &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
                text.push_str("\n  | ");
                text.push_str(line);
            }
        }
        text
    }

    /// The most memory that the process has had resident, on systems that tell.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()?)).ok()?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }

    fn log_tail(&self) -> std::io::Result<String> {
        let file = File::open(&self.log)?;
        let size = file.metadata()?.len();
        let mut tail = vec![0; size.min(QUOTED_BYTES) as usize];
        file.read_exact_at(&mut tail, size.saturating_sub(QUOTED_BYTES))?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {}; check its permissions, or choose another --dir",
        path.display()
    )
}
