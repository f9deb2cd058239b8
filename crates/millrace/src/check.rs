//! `millrace check`: verifies a stopped node's folder.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use millrace_store::{Finding, OsFileSystem, Remedy, StoreError, check};
use serde_json::json;

use crate::client_args::ClientArgs;
use crate::terminal::{counted, print, print_json};

/// Verify a stopped node's data folder, and exit 1 if it is damaged. It changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace check ./millrace-data/node-1")]
pub struct Args {
    /// The node's --data-dir
    dir: PathBuf,
}

/// A word for scripts, and words for people.
fn describe(remedy: Remedy) -> (&'static str, &'static str) {
    match remedy {
        Remedy::Rewrite => ("rewrite", "the node writes it again from its other files"),
        Remedy::Fetch => (
            "fetch",
            "the node fetches what it needs of it from other nodes",
        ),
        Remedy::Refill => (
            "refill",
            "the node sets the whole folder aside, and is refilled from other nodes",
        ),
    }
}

pub fn run(Args { dir }: Args, client: &ClientArgs) -> anyhow::Result<()> {
    let report = check(Arc::new(OsFileSystem), &dir).map_err(|error| match error {
        StoreError::InUse { dir } => anyhow!("a node is using {}; stop it first", dir.display()),
        other => other.into(),
    })?;
    let dir = dir.display();
    let findings = &report.findings;
    let printed = if client.json {
        let problem = |it: &Finding| json!({"message": it.fault.to_string(), "remedy": describe(it.remedy).0});
        print_json(&json!({
            "damaged": !findings.is_empty(),
            "problems": Vec::from_iter(findings.iter().map(problem)),
            "journal_files": report.files,
            "journal_bytes": report.bytes,
        }))
    } else if findings.is_empty() {
        let files = counted(report.files, "journal file");
        let size = ByteSize(report.bytes);
        print(format!("{dir} is sound: {size} in {files}"))
    } else {
        findings
            .iter()
            .try_for_each(|it| print(format!("{}; {}", it.fault, describe(it.remedy).1)))
    };
    // Before a closed pipe, which would pass for success.
    ensure!(
        findings.is_empty(),
        "{dir} is damaged; start its node while the others are up, and it repairs itself. A cluster of one says at its start how to salvage it"
    );
    Ok(printed?)
}
