//! A consumer's partitions, how far the application has got in each, and the records that wait for it.

use std::collections::{BTreeMap, VecDeque};

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::{self, place};

use crate::chunk::Chunk;
use crate::{Error, ErrorCode, Offset, StoredRecord, TopicPartition};

/// The steps by which a consumer gains a partition and gives it up, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Assigned, and the application does not know yet.
    New,
    Active,
    /// Revoked, and the application does not know yet.
    Revoked,
    /// The application knows of the revocation, and may still commit.
    Parting,
    /// The partition's release is queued behind its last commit.
    Releasing,
}

impl Ownership {
    /// Whether the application has been told that it owns the partition, and may still commit it.
    pub fn is_announced(self) -> bool {
        !matches!(self, Self::New | Self::Releasing)
    }
}

pub struct Held {
    pub named: v1::TopicPartition,
    pub ownership: Ownership,
    /// The next offset to hand out.
    pub position: Offset,
    /// The next offset to arrive.
    arrived: Offset,
    /// The last commit that was acknowledged, or the offset at which the partition was assigned.
    pub committed: Offset,
    pub paused: bool,
    /// The node has yet to be told of the partition's position or pause.
    pub moved: bool,
    /// Seeks that the node has yet to answer. Records that come before the answers are from an earlier place.
    pub seeks: u32,
}

impl Held {
    pub fn at(&self, offset: Offset) -> v1::GroupOffset {
        v1::GroupOffset {
            previous: None,
            partition: Some(self.named.clone()),
            offset,
            metadata: String::new(),
        }
    }
}

#[derive(Default)]
pub struct Holdings {
    pub held: BTreeMap<TopicPartition, Held>,
    /// The responses that wait for the application, each with the offset that follows it.
    chunks: VecDeque<(Chunk, Offset)>,
    /// The first record that is handed out and not finished.
    in_hand: Option<(TopicPartition, Offset)>,
    /// The last record came from the first response, which has more.
    pub continues: bool,
    /// How many responses are consumed or dropped, and not yet credited back to the node.
    pub credit: u32,
    /// Some partition may have [moved](Held::moved).
    has_moved: bool,
}

impl Holdings {
    /// The partition that a node's message names, unless the message is about a deleted topic of the same name.
    pub fn find(&mut self, named: &v1::TopicPartition) -> Option<&mut Held> {
        let held = self.held.get_mut(&TopicPartition::from_node(named));
        held.filter(|held| held.named.topic_id == named.topic_id)
    }

    pub fn owned(&self, partition: &TopicPartition) -> Result<&Held, Error> {
        let held = self.held.get(partition);
        let held = held.filter(|held| held.ownership.is_announced());
        held.ok_or_else(|| {
            let message = format!(
                "this consumer does not own {partition}; use only partitions that it was assigned and has not lost"
            );
            Error::refused(ErrorCode::NotOwner, message)
        })
    }

    pub fn assign(&mut self, start: v1::GroupOffset) {
        let named = start.partition.unwrap_or_default();
        let held = Held {
            ownership: Ownership::New,
            position: start.offset,
            arrived: start.offset,
            committed: start.offset,
            paused: false,
            moved: false,
            seeks: 0,
            named,
        };
        self.held
            .insert(TopicPartition::from_node(&held.named), held);
    }

    pub fn receive(&mut self, records: v1::Records) -> Result<(), Error> {
        let next = records.next.unwrap_or_default();
        let named = next.partition.unwrap_or_default();
        self.credit += 1;
        let is_wanted = |held: &&mut Held| {
            let is_current = !held.paused && !held.moved && held.seeks == 0;
            is_current && matches!(held.ownership, Ownership::New | Ownership::Active)
        };
        let Some(held) = self.find(&named).filter(is_wanted) else {
            return Ok(());
        };
        let partition = TopicPartition::from_node(&named);
        match Chunk::parse(partition.clone(), held.arrived, records.batches) {
            Ok(chunk) => {
                held.arrived = next.offset;
                self.chunks.push_back((chunk, next.offset));
                self.credit -= 1;
                Ok(())
            }
            Err(error) => {
                self.restart(&partition, |held| held.paused = true);
                Err(error)
            }
        }
    }

    /// The partition of the next record, and the end of its response.
    pub fn upcoming(&self) -> Option<(&Held, Offset)> {
        let (chunk, end) = self.chunks.front()?;
        Some((self.held.get(&chunk.partition)?, *end))
    }

    /// The next record of the first response, if it has one left. A partition that cannot be decoded is paused.
    pub fn take(&mut self) -> Result<Option<StoredRecord>, Error> {
        let Some((chunk, end)) = self.chunks.front_mut() else {
            return Ok(None);
        };
        let taken = chunk.take();
        let end = *end;
        let partition = &chunk.partition;
        let Ok(record) = taken else {
            let partition = partition.clone();
            self.restart(&partition, |held| held.paused = true);
            return taken;
        };
        let position = record.as_ref().map_or(end, |record| record.offset + 1);
        if let Some(held) = self.held.get_mut(partition) {
            held.position = position;
        }
        if let Some(record) = &record {
            self.in_hand
                .get_or_insert_with(|| (partition.clone(), record.offset));
        }
        self.continues = position < end;
        if position >= end {
            self.chunks.pop_front();
            self.credit += 1;
        }
        Ok(record)
    }

    pub fn is_busy(&self) -> bool {
        self.in_hand.is_some() || !self.chunks.is_empty()
    }

    pub fn finish(&mut self) {
        (self.in_hand, self.continues) = (None, false);
    }

    pub fn put_back(&mut self) {
        if let Some((partition, offset)) = self.in_hand.clone() {
            self.seek(&partition, offset);
        }
    }

    pub fn seek(&mut self, partition: &TopicPartition, offset: Offset) {
        self.in_hand.take_if(|(in_hand, _)| in_hand == partition);
        self.restart(partition, |held| held.position = offset);
    }

    /// Changes a partition, and drops its buffered records so that the node sends them again.
    pub fn restart(&mut self, partition: &TopicPartition, change: impl FnOnce(&mut Held)) {
        if let Some(held) = self.held.get_mut(partition) {
            change(held);
            self.has_moved = true;
            (held.moved, held.arrived) = (true, held.position);
            self.drop_chunks(partition);
        }
    }

    pub fn drop_chunks(&mut self, partition: &TopicPartition) {
        let before = self.chunks.len();
        let first = self.chunks.front();
        self.continues &= first.is_some_and(|(chunk, _)| chunk.partition != *partition);
        self.chunks
            .retain(|(chunk, _)| chunk.partition != *partition);
        self.credit += (before - self.chunks.len()) as u32;
    }

    pub fn remove(&mut self, partition: &TopicPartition) -> Option<Held> {
        self.drop_chunks(partition);
        self.in_hand.take_if(|(in_hand, _)| in_hand == partition);
        self.held.remove(partition)
    }

    /// Adds the seeks, pauses and resumes that the node has yet to be told of.
    pub fn request_moves(&mut self, requests: &mut VecDeque<Request>) {
        if !std::mem::take(&mut self.has_moved) {
            return;
        }
        let mut paused = Vec::new();
        let mut resumed = Vec::new();
        for held in self.held.values_mut().filter(|held| held.moved) {
            held.moved = false;
            if held.paused {
                paused.push(held.named.clone());
                continue;
            }
            held.seeks += 1;
            resumed.push(held.named.clone());
            let target = Some(place::Target::Offset(held.position));
            requests.push_back(Request::Seek(v1::Seek {
                partition: Some(held.named.clone()),
                place: Some(v1::Place { target }),
            }));
        }
        let some = |partitions: Vec<_>| {
            (!partitions.is_empty()).then_some(v1::TopicPartitions { partitions })
        };
        requests.extend(some(paused).map(Request::Pause));
        requests.extend(some(resumed).map(Request::Resume));
    }

    /// Removes those of `partitions` that still await their release, and names them for the node.
    pub fn release(&mut self, mut partitions: Vec<TopicPartition>) -> v1::TopicPartitions {
        let is_releasing = |held: &Held| held.ownership == Ownership::Releasing;
        partitions.retain(|partition| self.held.get(partition).is_some_and(is_releasing));
        let released = partitions.iter().filter_map(|it| self.remove(it));
        let partitions = released.map(|held| held.named).collect();
        v1::TopicPartitions { partitions }
    }

    /// Forgets what was under way on a stream that has ended.
    pub fn detach(&mut self) {
        self.chunks.clear();
        (self.credit, self.continues) = (0, false);
        for held in self.held.values_mut() {
            (held.arrived, held.moved, held.seeks) = (held.position, false, 0);
        }
    }

    /// Moves every partition that is at step `from` to step `to`, and returns those partitions.
    pub fn advance(&mut self, from: Ownership, to: Ownership) -> Vec<TopicPartition> {
        let moving = self
            .held
            .iter_mut()
            .filter(|(_, held)| held.ownership == from);
        let moved = moving.map(|(partition, held)| {
            held.ownership = to;
            partition.clone()
        });
        moved.collect()
    }

    pub fn positions(&self) -> Vec<(TopicPartition, Offset)> {
        let known = self.held.iter();
        let known = known.filter(|(_, held)| held.ownership.is_announced());
        known
            .map(|(it, held)| (it.clone(), held.position))
            .collect()
    }

    /// Each partition, and the offset up to which it is finished.
    pub fn finished(&self) -> impl Iterator<Item = (&Held, Offset)> {
        self.held
            .iter()
            .map(|(partition, held)| match &self.in_hand {
                Some((in_hand, offset)) if in_hand == partition => (held, *offset),
                _ => (held, held.position),
            })
    }
}
