//! Writes records to standard output, and notices when the writing must stop.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Context;
use millrace_client::{Offset, StoredRecord};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use crate::jsonl;

/// Output is written once this much is waiting, or no more records are.
const WRITE_BYTES: usize = 256 << 10;
/// How long a write that is under way may take to finish after Ctrl-C.
const STOP_GRACE: Duration = Duration::from_secs(1);

pub async fn out_of_time(stop: &CancellationToken) {
    stop.cancelled().await;
    tokio::time::sleep(STOP_GRACE).await;
}

/// Records on their way to standard output.
pub struct Output {
    json: bool,
    /// For each topic that has records from before a resize, where its last resize fell in each partition.
    pub last_barriers: HashMap<String, Vec<Offset>>,
    text: Vec<u8>,
    out: tokio::io::Stdout,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            last_barriers: HashMap::new(),
            text: Vec::new(),
            out: tokio::io::stdout(),
        }
    }

    pub fn push(&mut self, record: &StoredRecord) -> anyhow::Result<()> {
        if self.json {
            let barriers = self.last_barriers.get(&*record.topic);
            let before_resize = barriers.is_some_and(|barriers| {
                let barrier = barriers.get(record.partition as usize);
                barrier.is_none_or(|&barrier| record.offset < barrier)
            });
            jsonl::write(&mut self.text, record, before_resize)?;
        } else {
            let value = record.value.as_deref().unwrap_or_default();
            self.text.extend_from_slice(value);
        }
        self.text.push(b'\n');
        Ok(())
    }

    pub fn has_space(&self) -> bool {
        self.text.len() < WRITE_BYTES
    }

    pub async fn flush(&mut self) -> anyhow::Result<()> {
        let written = self.out.write_all(&self.text).await;
        self.text.clear();
        let flushed = written.and(self.out.flush().await);
        flushed.context("cannot write to standard output")
    }
}

/// Resolves when the reader of a pipe has gone, which would otherwise show only at the next record.
pub async fn output_closed() -> io::Result<()> {
    // The pipe is only watched, so it need not be made non-blocking.
    let output = pipe::Sender::from_owned_fd_unchecked(io::stdout().as_fd().try_clone_to_owned()?)?;
    output.ready(Interest::ERROR).await.map(drop)
}
