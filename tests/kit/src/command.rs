//! A process that is yet to start: its arguments, variables, files and input.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};

use tempfile::TempDir;

use crate::child::Child;
use crate::output::Output;
use crate::process::Process;

/// A shell command that fails if any part of a pipe does.
pub fn shell(script: &str) -> Command {
    let mut command =
        Command::new("bash", Surroundings::Isolated).args(["-o", "pipefail", "-c", script]);
    command.inner.process_group(0);
    command.leads_group = true;
    command
}

/// What a process shares with the program that starts it.
#[derive(Clone, Copy, PartialEq)]
pub enum Surroundings {
    /// The process runs in a temporary folder and sees no inherited `MILLRACE_*` variable. Its output is captured.
    Isolated,
    /// The process inherits the folder, the variables and the output streams, so its captured [`Output`] is empty.
    Inherited,
}

/// A process to start.
pub struct Command {
    inner: process::Command,
    surroundings: Surroundings,
    folder: TempDir,
    leads_group: bool,
}

impl Command {
    /// Runs `program` with no arguments.
    pub fn new(program: impl AsRef<OsStr>, surroundings: Surroundings) -> Self {
        let folder = TempDir::new().unwrap();
        let mut inner = process::Command::new(program);
        inner.stdin(Stdio::piped());
        if surroundings == Surroundings::Isolated {
            inner.current_dir(&folder);
            for (name, _) in std::env::vars_os() {
                if name.as_encoded_bytes().starts_with(b"MILLRACE_") {
                    inner.env_remove(name);
                }
            }
        }
        Self {
            inner,
            surroundings,
            folder,
            leads_group: false,
        }
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.inner.args(args);
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    /// Has a shell run `setup`, such as a `ulimit`, and then become this command, with its arguments and variables.
    pub fn after(self, setup: &str) -> Self {
        let script = format!(r#"{setup} && exec "$0" "$@""#);
        let shell = Self::new("bash", self.surroundings).args(["-c", &script]);
        let shell = shell
            .arg(self.inner.get_program())
            .args(self.inner.get_args());
        let variables =
            (self.inner.get_envs()).filter_map(|(name, value)| name.to_str().zip(value));
        variables.fold(shell, |shell, (name, value)| shell.env(name, value))
    }

    /// Puts a file in the folder in which an isolated process runs.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.folder.path().join(name), content).unwrap();
        self
    }

    /// Gives the process all of its standard input, which is otherwise a pipe that stays open.
    pub fn input(mut self, content: impl AsRef<[u8]>) -> Self {
        self = self.file("stdin", content);
        self.inner
            .stdin(File::open(self.folder.path().join("stdin")).unwrap());
        self
    }

    /// Starts the process, and does not wait for it.
    pub fn spawn(mut self) -> Process {
        let capture = |name| File::create(self.folder.path().join(name)).unwrap();
        let (stdout, stderr) = (capture("stdout"), capture("stderr"));
        if self.surroundings == Surroundings::Isolated {
            self.inner.stdout(stdout).stderr(stderr);
        }
        Process {
            child: Child(self.inner.spawn().unwrap()),
            arguments: self.inner.get_args().map(Into::into).collect(),
            folder: self.folder,
            leads_group: self.leads_group,
        }
    }

    /// Runs the process to its end, which must be a success.
    pub async fn succeeds(self) -> Output {
        self.exits(0).await
    }

    /// Runs the process to its end, which must have this exit status.
    pub async fn exits(self, code: i32) -> Output {
        self.spawn().exits(code).await
    }
}
