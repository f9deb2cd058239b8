//! A child process, and what `/proc` says of it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;

/// Any child process. Dropping it kills the process.
pub struct Child(pub std::process::Child);

impl Drop for Child {
    fn drop(&mut self) {
        // These fail only if the process is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Child {
    /// The memory that the process has resident now.
    pub fn memory(&self) -> Result<ByteSize> {
        self.status_size("VmRSS:")
    }

    /// The most memory that the process has had resident since its start, or since [`reset_peak`](Self::reset_peak).
    pub fn peak_memory(&self) -> Result<ByteSize> {
        self.status_size("VmHWM:")
    }

    /// Has the peak start again from what is resident now.
    pub fn reset_peak(&self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.0.id()), "5")?)
    }

    /// The processor time that the process has used, in all its threads and in the kernel.
    pub fn processor_time(&self) -> Result<Duration> {
        let stat = self.read_proc("stat")?;
        let (_, after_name) = stat
            .rsplit_once(')')
            .context("/proc/PID/stat has no program name")?;
        // utime and stime, which Linux gives in hundredths of a second.
        let ticks = after_name
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(str::parse::<u64>);
        Ok(Duration::from_millis(10 * ticks.sum::<Result<u64, _>>()?))
    }

    /// How much the process has sent to the disk since its start.
    pub fn disk_writes(&self) -> Result<ByteSize> {
        let counts = self.read_proc("io")?;
        let count = counts
            .lines()
            .find_map(|line| line.strip_prefix("write_bytes:"));
        Ok(ByteSize(
            count
                .context("/proc/PID/io has no write_bytes")?
                .trim()
                .parse()?,
        ))
    }

    fn status_size(&self, field: &str) -> Result<ByteSize> {
        let status = self.read_proc("status")?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        let value =
            value.with_context(|| format!("a process has no {field} line; it may have stopped"))?;
        Ok(ByteSize::kib(value.trim().parse()?))
    }

    fn read_proc(&self, name: &str) -> Result<String> {
        let path = format!("/proc/{}/{name}", self.0.id());
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}; only Linux has it"))
    }
}
