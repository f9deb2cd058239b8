//! Child processes that end with their test, and show their standard error if it fails.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use super::{eventually, require};

/// The binary under test.
pub const MILLRACE: &str = env!("CARGO_BIN_EXE_millrace");
const LINES_SHOWN: usize = 60;

/// `millrace` with the words of `line` as its arguments. `TESTED_MILLRACE` names another build to run, such as a release.
pub fn millrace(line: &str) -> Command {
    let tested = std::env::var("TESTED_MILLRACE");
    program(tested.as_deref().unwrap_or(MILLRACE), line)
}

pub fn program(path: &str, line: &str) -> Command {
    Command::new(path).args(line.split_whitespace())
}

/// This test program, to run one of its ignored tests as a process that can be killed and frozen.
pub fn own_test(name: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    Command::new(program.to_str().unwrap()).args([name, "--exact", "--ignored", "--nocapture"])
}

/// A shell command that fails if any part of a pipe does.
pub fn shell(script: &str) -> Command {
    let mut command = Command::new("bash").args(["-o", "pipefail", "-c", script]);
    command.inner.process_group(0);
    command.leads_group = true;
    command
}

/// A process to start. It runs in a temporary folder, and sees none of the caller's `MILLRACE_*` variables.
pub struct Command {
    inner: process::Command,
    folder: TempDir,
    leads_group: bool,
}

impl Command {
    fn new(program: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut inner = process::Command::new(program);
        inner.current_dir(&folder).stdin(Stdio::piped());
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"MILLRACE_") {
                inner.env_remove(name);
            }
        }
        Self {
            inner,
            folder,
            leads_group: false,
        }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.inner.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    /// Has a shell run `setup`, such as a `ulimit`, and then become this command. It keeps its arguments and variables.
    pub fn after(self, setup: &str) -> Self {
        let script = format!(r#"{setup} && exec "$0" "$@""#);
        let shell = Self::new("bash").args(["-c", &script]);
        let shell = shell
            .arg(self.inner.get_program())
            .args(self.inner.get_args());
        let variables =
            (self.inner.get_envs()).filter_map(|(name, value)| name.to_str().zip(value));
        variables.fold(shell, |shell, (name, value)| shell.env(name, value))
    }

    /// Puts a file in the folder that it runs in.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.folder.path().join(name), content).unwrap();
        self
    }

    /// Gives it all of its standard input. Otherwise that is a pipe, which stays open.
    pub fn input(mut self, content: impl AsRef<[u8]>) -> Self {
        self = self.file("stdin", content);
        self.inner
            .stdin(File::open(self.folder.path().join("stdin")).unwrap());
        self
    }

    pub fn spawn(mut self) -> Process {
        let capture = |name| File::create(self.folder.path().join(name)).unwrap();
        let child = self
            .inner
            .stdout(capture("stdout"))
            .stderr(capture("stderr"))
            .spawn();
        Process {
            child: child.unwrap(),
            command: self,
        }
    }

    /// Runs it to its end, which must be a success.
    pub async fn succeeds(self) -> Output {
        self.exits(0).await
    }

    /// Runs it to its end, which must have this exit status.
    pub async fn exits(self, code: i32) -> Output {
        self.spawn().exits(code).await
    }
}

/// A process that was started. Dropping it kills it.
pub struct Process {
    child: Child,
    command: Command,
}

impl Process {
    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The bytes that it has resident.
    pub fn memory(&self) -> u64 {
        self.size("VmRSS:")
    }

    /// The most that it has had resident.
    pub fn peak_memory(&self) -> u64 {
        self.size("VmHWM:")
    }

    fn size(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let mut words = status.split_whitespace().skip_while(|&word| word != field);
        words.nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(
            self.signal_if_running(signal),
            "the process has ended by itself"
        );
    }

    /// Returns whether it was.
    pub fn signal_if_running(&mut self, signal: Signal) -> bool {
        self.is_running() && kill_process(Pid::from_child(&self.child), signal).is_ok()
    }

    /// Sends SIGKILL, if it still runs, and waits until it is gone.
    pub fn kill(&mut self) {
        if self.command.leads_group {
            // It fails only if the whole group has ended already.
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn write(&mut self, input: &str) {
        let stdin = self
            .child
            .stdin
            .as_mut()
            .expect("standard input is an open pipe");
        stdin.write_all(input.as_bytes()).unwrap();
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// What it has printed so far.
    pub fn output(&self) -> Output {
        let read = |name| fs::read(self.command.folder.path().join(name)).unwrap();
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

    pub async fn ends(&mut self) -> ExitStatus {
        eventually("the process exits", async || {
            self.status().ok_or_else(|| "it running".into())
        })
        .await
    }

    /// Waits for its end, which must have this exit status.
    pub async fn exits(&mut self, code: i32) -> Output {
        let status = self.ends().await;
        assert_eq!(
            status.code(),
            Some(code),
            "{status} from {:?}",
            self.arguments()
        );
        self.output()
    }

    fn arguments(&self) -> Vec<&OsStr> {
        self.command.inner.get_args().collect()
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
                self.arguments().join(" ".as_ref()).display()
            );
        }
    }
}

/// What a process printed.
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Output {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.text()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Checks that standard error has all of `words`.
    #[track_caller]
    pub fn complains_of(&self, words: &[&str]) {
        assert_mentions(&self.stderr, words);
    }
}

/// Checks that a message has all of `words`.
#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}
