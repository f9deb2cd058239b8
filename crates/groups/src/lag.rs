//! How far behind a group is. Descriptions, the console and the metrics all measure lag here.

use std::collections::BTreeMap;
use std::ops::Range;

use millrace_cluster::Catalog;
use millrace_coordinator::wire::{self, Description};
use millrace_partition::Partition;
use millrace_record::Offset;

use crate::fact;

/// How far behind a group is in one partition.
#[derive(Clone, Copy, Debug)]
pub struct Lag {
    /// The readable records that the group has yet to read.
    pub records: u64,
    /// The offsets that retention or a trim removed before the group got to them.
    pub removed_unread: u64,
}

impl Lag {
    /// Measures a partition that began at `initial_offset` and holds `offsets`. With no commit, every record is unread.
    pub async fn measure(
        partition: &Partition,
        offsets: Range<Offset>,
        initial_offset: Offset,
        committed: Option<Offset>,
    ) -> Option<Self> {
        let next = committed.map_or(offsets.start, |it| it.max(initial_offset));
        let unread = next.max(offsets.start)..offsets.end;
        Some(Self {
            records: partition.count(unread).await.ok()?,
            removed_unread: offsets.start.saturating_sub(next),
        })
    }
}

/// A group's topics, with those that its classic members subscribe to and have yet to commit in.
pub fn topics_of(group: &Description, catalog: &Catalog) -> Vec<wire::Topic> {
    let rebalance = group.rebalance.as_ref();
    let are_consumers = rebalance.is_some_and(|it| it.is_of_consumers());
    let consumers = group.classic_members.values().filter(|_| are_consumers);
    let mut topics =
        BTreeMap::from_iter(group.topics.iter().map(|it| (it.name.clone(), it.clone())));
    for name in consumers.flat_map(|member| member.topics()) {
        if let Some(topic) = catalog.topic(&name) {
            topics.entry(name).or_insert_with(|| fact(&topic));
        }
    }
    topics.into_values().collect()
}
