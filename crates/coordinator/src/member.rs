//! One member of a group, and its three sets of partitions.

use std::collections::{BTreeMap, BTreeSet};

use crate::wire::{AbortedOffsets, MemberRecord, Partition, PartitionRun, Polling, Profile};

/// A set of partitions, in order of topic and index.
pub type Partitions = BTreeSet<Partition>;

/// The fields are those of [`MemberRecord`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub profile: Profile,
    pub attachment: u64,
    pub stream: u64,
    pub sequence: u64,
    pub joined: u64,
    pub epoch: u64,
    pub revoked_since: u64,
    pub target: Partitions,
    pub owned: Partitions,
    pub revoked: Partitions,
    pub polling: Option<Polling>,
    pub aborted: BTreeMap<Partition, AbortedOffsets>,
    pub transacts: bool,
    pub host: String,
}

impl Member {
    pub fn subscribes(&self, topic: &String) -> bool {
        self.profile.topics.binary_search(topic).is_ok()
    }

    /// The target partitions that the member lacks, or must release first: a revocation is never taken back.
    pub fn awaited(&self) -> impl Iterator<Item = Partition> {
        let lacking = self.target.difference(&self.owned);
        lacking
            .chain(self.target.intersection(&self.revoked))
            .copied()
    }

    pub fn record(&self) -> MemberRecord {
        MemberRecord {
            profile: Some(self.profile.clone()),
            attachment: self.attachment,
            stream: self.stream,
            joined: self.joined,
            epoch: self.epoch,
            revoked_since: self.revoked_since,
            target: pack(&self.target),
            owned: pack(&self.owned),
            revoked: pack(&self.revoked),
            polling: self.polling.clone(),
            aborted: self.aborted.values().copied().collect(),
            transacts: self.transacts,
            host: self.host.clone(),
        }
    }
}

impl From<MemberRecord> for Member {
    fn from(record: MemberRecord) -> Self {
        let aborted = record.aborted.iter();
        let aborted = aborted.filter_map(|it| Some((it.partition?, *it)));
        Self {
            profile: record.profile.unwrap_or_default(),
            attachment: record.attachment,
            stream: record.stream,
            sequence: 0,
            joined: record.joined,
            epoch: record.epoch,
            revoked_since: record.revoked_since,
            target: unpack(&record.target),
            owned: unpack(&record.owned),
            revoked: unpack(&record.revoked),
            polling: record.polling,
            aborted: aborted.collect(),
            transacts: record.transacts,
            host: record.host,
        }
    }
}

/// Packs partitions into runs, as a member's record stores them.
pub fn pack(partitions: &Partitions) -> Vec<PartitionRun> {
    let mut runs = Vec::<PartitionRun>::new();
    for &Partition { topic, index } in partitions {
        match runs.last_mut().filter(|run| run.topic == topic) {
            Some(run) => run.indexes.push(index),
            None => runs.push(PartitionRun {
                topic,
                indexes: vec![index],
            }),
        }
    }
    runs
}

/// The partitions in a member's record.
pub fn unpack(runs: &[PartitionRun]) -> Partitions {
    let partitions = runs.iter().flat_map(|run| {
        let topic = run.topic;
        let indexes = run.indexes.iter();
        indexes.map(move |&index| Partition { topic, index })
    });
    partitions.collect()
}
