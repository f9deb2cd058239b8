//! A consumer's partitions, how far the application has got in each, and the records that wait for it.

use std::collections::{BTreeMap, VecDeque};

use millrace_proto::v1;

use crate::chunk::Chunk;
use crate::{Error, Offset, StoredRecord, TopicPartition};

/// A partition's way through a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Assigned, and the application does not know yet.
    New,
    Active,
    /// Revoked, and the application does not know yet.
    Revoked,
    /// The application knows, and may still commit.
    Parting,
    /// Its release waits behind its last commit.
    Releasing,
}

pub struct Held {
    pub named: v1::TopicPartition,
    pub phase: Phase,
    /// The next offset to hand out.
    pub position: Offset,
    /// The next offset to arrive.
    arrived: Offset,
    /// The last that was acknowledged, or where it began.
    pub committed: Offset,
    pub paused: bool,
    /// The node has yet to be told of its position or its pause.
    pub moved: bool,
    /// Seeks that the node has yet to answer. Records that come before the answers are from an earlier place.
    pub seeks: u32,
}

impl Held {
    pub fn at(&self, offset: Offset) -> v1::GroupOffset {
        v1::GroupOffset {
            partition: Some(self.named.clone()),
            offset,
            metadata: String::new(),
        }
    }
}

#[derive(Default)]
pub struct Holdings {
    pub held: BTreeMap<TopicPartition, Held>,
    /// Each with the offset that follows it.
    chunks: VecDeque<(Chunk, Offset)>,
    /// The first record that is handed out and not finished.
    in_hand: Option<(TopicPartition, Offset)>,
    /// The last record came from the first response, which has more.
    pub continues: bool,
    /// Responses that are dealt with, and that the node has not been given credit for.
    pub credit: u32,
}

impl Holdings {
    /// The partition that a node's message names, unless that is one of an earlier topic.
    pub fn find(&mut self, named: &v1::TopicPartition) -> Option<&mut Held> {
        let held = self.held.get_mut(&TopicPartition::from_node(named));
        held.filter(|held| held.named.topic_id == named.topic_id)
    }

    pub fn assign(&mut self, start: v1::GroupOffset) {
        let named = start.partition.unwrap_or_default();
        let held = Held {
            phase: Phase::New,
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
            is_current && matches!(held.phase, Phase::New | Phase::Active)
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
        let (taken, end, partition) = (chunk.take(), *end, &chunk.partition);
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

    /// Changes a partition, and drops what has arrived of it so that the node sends that again.
    pub fn restart(&mut self, partition: &TopicPartition, change: impl FnOnce(&mut Held)) {
        if let Some(held) = self.held.get_mut(partition) {
            change(held);
            (held.moved, held.arrived) = (true, held.position);
            self.drop_chunks(partition);
        }
    }

    pub fn drop_chunks(&mut self, partition: &TopicPartition) {
        let (before, first) = (self.chunks.len(), self.chunks.front());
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

    /// Forgets what was under way on a stream that has ended.
    pub fn detach(&mut self) {
        self.chunks.clear();
        (self.credit, self.continues) = (0, false);
        for held in self.held.values_mut() {
            (held.arrived, held.moved, held.seeks) = (held.position, false, 0);
        }
    }

    /// Moves the partitions in one phase to another, and returns them.
    pub fn advance(&mut self, from: Phase, to: Phase) -> Vec<TopicPartition> {
        let moving = self.held.iter_mut().filter(|(_, held)| held.phase == from);
        let moved = moving.map(|(partition, held)| {
            held.phase = to;
            partition.clone()
        });
        moved.collect()
    }

    pub fn positions(&self) -> Vec<(TopicPartition, Offset)> {
        let known = self.held.iter();
        let known = known.filter(|(_, held)| !matches!(held.phase, Phase::New | Phase::Releasing));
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
