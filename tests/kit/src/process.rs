//! Child processes that end with their test, and show their standard error if the test fails.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::process::ExitStatus;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};
use tempfile::TempDir;

use crate::child::Child;
use crate::output::Output;
use crate::wait::{eventually, require};

const LINES_SHOWN: usize = 60;

/// A process that was started. Dropping it kills the process.
pub struct Process {
    pub(crate) child: Child,
    pub(crate) arguments: Vec<OsString>,
    /// Holds the files `stdout` and `stderr`.
    pub(crate) folder: TempDir,
    pub(crate) leads_group: bool,
}

impl Process {
    /// Whether the process has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// How the process ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.0.try_wait().unwrap()
    }

    /// The process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child.0)
    }

    /// The bytes that the process has resident.
    pub fn memory(&self) -> u64 {
        self.child.memory().unwrap().as_u64()
    }

    /// The most bytes that the process has had resident.
    pub fn peak_memory(&self) -> u64 {
        self.child.peak_memory().unwrap().as_u64()
    }

    /// The operating system's view of the process.
    pub fn child(&self) -> &Child {
        &self.child
    }

    /// Sends a signal to the process, which must be running.
    pub fn signal(&mut self, signal: Signal) {
        assert!(
            self.signal_if_running(signal),
            "the process has ended by itself"
        );
    }

    /// Sends a signal, and returns whether the process was there to get it. After SIGSTOP, every thread has stopped.
    pub fn signal_if_running(&mut self, signal: Signal) -> bool {
        let is_sent = self.is_running() && kill_process(self.pid(), signal).is_ok();
        if is_sent && signal == Signal::STOP {
            // The other threads run on until one has been scheduled to take the signal. `NOWAIT` leaves an exit to be reaped.
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(self.pid()), options).unwrap();
        }
        is_sent
    }

    /// Sends SIGKILL, if the process still runs, and waits until it is gone.
    pub fn kill(&mut self) {
        if self.leads_group {
            // The signal fails only if the whole group has ended already.
            _ = kill_process_group(self.pid(), Signal::KILL);
        }
        self.child.0.kill().unwrap();
        self.child.0.wait().unwrap();
    }

    /// Writes to standard input.
    pub fn write(&mut self, input: &str) {
        let stdin = self
            .child
            .0
            .stdin
            .as_mut()
            .expect("standard input is an open pipe");
        stdin.write_all(input.as_bytes()).unwrap();
    }

    /// Closes standard input.
    pub fn close_input(&mut self) {
        self.child.0.stdin = None;
    }

    /// What the process has printed so far.
    pub fn output(&self) -> Output {
        let read = |name| fs::read(self.folder.path().join(name)).unwrap();
        Output {
            stdout: read("stdout"),
            stderr: String::from_utf8_lossy(&read("stderr")).into(),
        }
    }

    /// Waits until its standard output has at least `count` whole lines.
    pub async fn printed_lines(&self, count: usize) -> Output {
        eventually(&format!("{count} lines are printed"), async || {
            let output = self.output();
            let lines = output.stdout.iter().filter(|&&byte| byte == b'\n').count();
            require(lines, |&lines| lines >= count).map(|_| output)
        })
        .await
    }

    /// Waits until its standard error has `words`.
    pub async fn logs(&self, words: &str) {
        eventually(&format!("{words:?} is logged"), async || {
            require(self.output().stderr, |log| log.contains(words))
        })
        .await;
    }

    /// Waits for the process to end.
    pub async fn ends(&mut self) -> ExitStatus {
        eventually("the process exits", async || {
            self.status().ok_or_else(|| "it running".into())
        })
        .await
    }

    /// Waits for the process to end, which must be with this exit status.
    pub async fn exits(&mut self, code: i32) -> Output {
        let status = self.ends().await;
        assert_eq!(
            status.code(),
            Some(code),
            "{status} from {:?}",
            self.arguments
        );
        self.output()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let stderr = self.output().stderr;
            let lines: Vec<_> = stderr.lines().collect();
            let last = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
            eprintln!(
                "\n--- {}\n{last}",
                self.arguments.join(" ".as_ref()).display()
            );
        }
    }
}
