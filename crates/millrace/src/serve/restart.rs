//! Starts a node again in the same process, after a failure that opening its folder afresh puts right.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use millrace_node::{FailedOpening, needs_reopening};

/// Set for a node whose last opening failed. A second failure is the disk's fault, and so is final.
const SECOND_OPENING: &str = "SECOND_OPENING_OF_MILLRACE";

/// Returns only with a failure that is final.
pub fn if_it_helps(program: &Path, failure: anyhow::Error) -> anyhow::Error {
    let mut command = Command::new(program);
    if failure.is::<FailedOpening>() && std::env::var_os(SECOND_OPENING).is_none() {
        command.env(SECOND_OPENING, "1");
    } else if needs_reopening(&failure) {
        command.env_remove(SECOND_OPENING);
    } else {
        return failure;
    }
    tracing::error!("{failure}; the node is starting again");
    // `exec` keeps the process id, and is as safe as a crash.
    let failure = command.args(std::env::args_os().skip(1)).exec();
    anyhow::Error::from(failure).context("cannot start again")
}
