//! Kafka's jars, and the clients in `Load.java` and `Features.java`.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use millrace_testkit::Child;
use serde::Deserialize;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Java {
    class_path: String,
    scratch: PathBuf,
}

pub fn succeeds(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_owned();
    let status = command.stdout(Stdio::null()).status();
    let status = status.with_context(|| format!("cannot start {}", program.display()))?;
    ensure!(
        status.success(),
        "{} ended with {status}",
        program.display()
    );
    Ok(())
}

impl Java {
    /// Fetches the jars that the tests use too, and compiles the clients into `scratch`.
    pub fn install(scratch: &Path) -> Result<Self> {
        succeeds(Command::new(format!("{ROOT}/tests/interop/kafka/run")).arg("--compile"))?;
        let class_path = format!("{}:{ROOT}/target/ci/kafka/java/lib/*", scratch.display());
        let mut javac = Command::new("javac");
        javac.args([
            "--release",
            "17",
            "-proc:none",
            "-Xlint:all,-path",
            "-Werror",
            "-cp",
            &class_path,
            "-d",
        ]);
        succeeds(
            javac
                .arg(scratch)
                .arg(format!("{ROOT}/benches/kafka/Load.java"))
                .arg(format!("{ROOT}/benches/features/Features.java")),
        )?;
        Ok(Self {
            class_path,
            scratch: scratch.into(),
        })
    }

    pub fn command(&self, flags: &[&str], main: &str) -> Command {
        let mut java = Command::new("java");
        java.args(flags).args([
            "-XX:-UsePerfData",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        ]);
        java.arg(format!("-Djava.io.tmpdir={}", self.scratch.display()));
        java.args(["-cp", &self.class_path, main]);
        java
    }
}

#[derive(Clone, Copy, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
}

/// What the Java client reports. `millrace bench --json` has the first four fields too.
#[derive(Deserialize)]
pub struct Answer {
    pub records: u64,
    pub seconds: f64,
    pub ack_latency_ms: Option<Percentiles>,
    pub end_to_end_latency_ms: Option<Percentiles>,
    /// The longest that a partition with records waiting acknowledged none.
    #[serde(default)]
    pub longest_wait_ms: f64,
    /// The records that were acknowledged in each tenth of the time.
    #[serde(default)]
    pub tenths: [u64; 10],
}

pub struct Client {
    pub process: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Client {
    pub fn start(java: &Java, main: &str) -> Result<Self> {
        let mut command = java.command(&["-Xms2g", "-Xmx2g", "-XX:+UseParallelGC"], main);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (orders, answers) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .context("the client has no pipes")?;
        Ok(Self {
            process: Child(child),
            orders,
            answers: BufReader::new(answers),
        })
    }

    pub fn order(&mut self, words: &str) -> Result<()> {
        let words = Vec::from_iter(words.split_whitespace());
        Ok(writeln!(self.orders, "{}", words.join(" "))?)
    }

    pub fn answer(&mut self) -> Result<Answer> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        serde_json::from_str(&line).context("the Java client has failed; see its error above")
    }
}
