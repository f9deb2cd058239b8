//! Compacting a topic to a tenth of its records, and reading what is left.

use anyhow::Result;
use millrace_client::{Compression, ConfigChange};

use crate::bench::{Bench, timed};
use crate::records::{Lines, read_by_stubs, time_reads};
use crate::sheet::Interface::Rust;
use crate::support::until;

const TOPIC: &str = "table";

pub async fn run(bench: &Bench<'_>, count: u32) -> Result<()> {
    let keys = count / 10;
    bench.create(TOPIC, 6).await?;
    let lines = Lines::generate(bench, count, keys)?;
    lines.write(bench, TOPIC, Compression::Lz4).await?;
    let compact = async || {
        let change = ConfigChange::new()
            .set("cleanup.policy", "compact")
            .set("max.compaction.lag.ms", "1");
        bench.admin.alter_topic(TOPIC, change).await?;
        until(async || {
            let left = read_by_stubs(bench, TOPIC).await?;
            Ok((left > keys).then(|| format!("{left} records are left")))
        })
        .await
    };
    let task = format!("Have {count} lines compacted to {keys}");
    bench
        .once(&task, Rust, async || timed(compact()).await)
        .await?;
    time_reads(bench, &format!("Read those {keys}"), TOPIC, keys).await
}
