//! The Tokio runtime that a command runs on.

/// Runs an asynchronous command on a runtime of its own.
pub fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    result
}
