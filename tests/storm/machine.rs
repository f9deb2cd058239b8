//! What one node runs on: it answers the shim's questions about the disk, the clock and the way to each peer.

#[path = "shim/src/question.rs"]
pub mod question;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::disk::Disk;
use crate::harness::Command;

/// How a machine is doing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Condition {
    /// Beyond the millisecond that every sync takes.
    pub sync_time: Duration,
    pub fails_writes: bool,
    pub fails_syncs: bool,
    pub hangs_journal_reads: bool,
    /// Stops the threads of the main runtime, and no others. See [`Machine::hangable`].
    pub hangs_runtime: bool,
    pub free_bytes: Option<u64>,
    pub clock_ahead_seconds: i64,
    /// Moves the wall clock and the boot clock, and not the monotonic one. See [`Machine::suspendable`].
    pub suspended_seconds: i64,
}

pub struct State {
    pub condition: Condition,
    pub disk: Disk,
    /// A write or a sync has been failed since this was last taken.
    pub has_failed: bool,
    /// A read of the journal has been held up.
    pub has_held_read: bool,
    /// The port of a link in place of each peer's own.
    routes: HashMap<u16, u16>,
}

pub struct Machine {
    pub state: Arc<Mutex<State>>,
    socket: PathBuf,
    _answering: AbortOnDropHandle<()>,
}

impl Machine {
    pub fn new(data_dir: &Path, routes: HashMap<u16, u16>) -> Self {
        let state = Arc::new(Mutex::new(State {
            condition: Condition::default(),
            disk: Disk::new(data_dir),
            has_failed: false,
            has_held_read: false,
            routes,
        }));
        let socket = data_dir.with_extension("socket");
        let (listener, shared) = (UnixListener::bind(&socket).unwrap(), state.clone());
        let answering = tokio::spawn(async move {
            let mut threads = JoinSet::new();
            loop {
                threads.spawn(converse(listener.accept().await.unwrap().0, shared.clone()));
                while threads.try_join_next().is_some() {}
            }
        });
        Self {
            state,
            socket,
            _answering: AbortOnDropHandle::new(answering),
        }
    }

    /// Has a command's boot clock count its machine's suspensions.
    pub fn suspendable(command: Command) -> Command {
        command.env(question::SUSPENDS, "1")
    }

    /// Lets a command's runtime be made to hang. The command is much slower for that.
    pub fn hangable(command: Command) -> Command {
        command.env(question::HANGS, "1")
    }

    /// Makes a command run on this machine.
    pub fn host(&self, command: Command) -> Command {
        let shim = std::env::current_exe()
            .unwrap()
            .with_file_name("libmillrace_shim.so");
        assert!(shim.exists(), "{} has not been built", shim.display());
        command
            .env("LD_PRELOAD", shim)
            .env(question::SOCKET, &self.socket)
    }
}

/// The answer that lets a thread go on, once `is_held` is false. `None` if the thread ends first.
async fn hold(thread: &mut UnixStream, is_held: impl Fn() -> bool) -> Option<i64> {
    while is_held() {
        let pause = Duration::from_millis(10);
        tokio::time::timeout(pause, thread.read_u8()).await.err()?;
    }
    Some(0)
}

/// Answers one thread of the node until that ends.
async fn converse(mut thread: UnixStream, state: Arc<Mutex<State>>) -> Option<()> {
    loop {
        let mut numbers = [[0; 8]; 5];
        thread.read_exact(numbers.as_flattened_mut()).await.ok()?;
        let [kind, process, first, second, third] = numbers.map(i64::from_ne_bytes);
        // It is gone if the node has just been killed.
        let file = || File::open(format!("/proc/{process}/fd/{first}")).ok();
        let condition = state.lock().condition;
        let fail = || {
            state.lock().has_failed = true;
            Errno::IO.raw_os_error().into()
        };
        let answer = match kind {
            question::WRITE if condition.fails_writes => fail(),
            question::WRITE if condition.free_bytes == Some(0) => {
                Errno::NOSPC.raw_os_error().into()
            }
            question::WRITE => {
                let range = second as u64..(second + third) as u64;
                state.lock().disk.write(file()?, range);
                0
            }
            question::SYNC if condition.fails_syncs => fail(),
            question::SYNC => {
                let file = file()?;
                // The wait ends early if the node is killed, and then nothing has been synced.
                let time = condition.sync_time + Duration::from_millis(1);
                tokio::time::timeout(time, thread.read_u8()).await.err()?;
                state.lock().disk.sync(file);
                0
            }
            question::READ => {
                let path = std::fs::read_link(format!("/proc/{process}/fd/{first}")).ok()?;
                let is_journal = path.extension().is_some_and(|it| it == "journal");
                state.lock().has_held_read |= is_journal && condition.hangs_journal_reads;
                hold(&mut thread, || {
                    is_journal && state.lock().condition.hangs_journal_reads
                })
                .await?
            }
            question::RUN if condition.hangs_runtime => {
                let name = std::fs::read_to_string(format!("/proc/{process}/task/{first}/comm"));
                let is_of_runtime = name.ok()?.starts_with("tokio");
                hold(&mut thread, || {
                    is_of_runtime && state.lock().condition.hangs_runtime
                })
                .await?
            }
            question::RUN => 0,
            question::SPACE => condition.free_bytes.map_or(-1, |bytes| bytes as i64),
            question::CLOCK => condition.clock_ahead_seconds + condition.suspended_seconds,
            question::SUSPENDED => condition.suspended_seconds,
            question::ROUTE => state
                .lock()
                .routes
                .get(&(first as u16))
                .map_or(first, |&port| port.into()),
            other => panic!("the shim has asked question {other}"),
        };
        thread.write_all(&answer.to_ne_bytes()).await.ok()?;
    }
}
