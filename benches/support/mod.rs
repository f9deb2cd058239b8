//! What the benchmarks share: a folder that is cleaned up, three real nodes, and writes to load them with.
//!
//! Memory and processor time are read from `/proc`, so the benchmarks that report them need Linux.

mod cluster;
mod writer;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

pub use self::cluster::{Cluster, NODES};
pub use self::writer::Writer;

/// The program under test, built with the benchmark's profile.
pub const MILLRACE: &str = env!("CARGO_BIN_EXE_millrace");

const WAIT_TIMEOUT: Duration = Duration::from_secs(600);
const WAIT_INTERVAL: Duration = Duration::from_millis(50);

/// The options of every benchmark.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to make the temporary folder for the data; choose a real disk
    #[arg(long, global = true, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// Passed by `cargo bench`, and not by `cargo test --all-targets`
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

/// Runs a benchmark with a temporary folder, which is removed on Ctrl-C too.
pub fn run(args: &Args, benchmark: impl AsyncFnOnce(&Path) -> Result<()>) -> Result<()> {
    if !args.bench {
        eprintln!("this is a benchmark; run it with `cargo bench`");
        return Ok(());
    }
    let dir = std::fs::create_dir_all(&args.dir)
        .and_then(|()| tempfile::tempdir_in(&args.dir))
        .with_context(|| {
            format!(
                "cannot make a folder in {}; choose another --dir",
                args.dir.display()
            )
        })?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            outcome = benchmark(dir.path()) => outcome,
            _ = interrupt.recv() => bail!("interrupted"),
        }
    })
}

/// Asks every 50 ms, for up to ten minutes, until `obstacle` finds none.
pub async fn until(mut obstacle: impl AsyncFnMut() -> Result<Option<String>>) -> Result<()> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let mut asked = Instant::now();
    while let Some(obstacle) = obstacle().await? {
        ensure!(
            Instant::now() < deadline,
            "after {WAIT_TIMEOUT:?}, {obstacle}"
        );
        // A question that is slow to answer must not take the nodes' time from what is waited for.
        tokio::time::sleep(WAIT_INTERVAL.max(4 * asked.elapsed().min(20 * WAIT_INTERVAL))).await;
        asked = Instant::now();
    }
    Ok(())
}

/// The median of one or more values.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
