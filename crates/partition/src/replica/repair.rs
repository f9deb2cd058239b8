//! What a replica does about a damaged batch: it has another replica answer for it, and fetches it again.

use std::fmt::Display;
use std::time::Duration;

use millrace_metrics::METRICS;
use millrace_record::{Batch, Offset};
use millrace_replication::Source;
use millrace_store::{Frame, Leftover, StoreError};
use prost::Message;
use tokio::time::timeout;

use crate::index::Row;
use crate::transfer::TransferError;
use crate::wire::{Question, Read, Reply, Span, question};
use crate::{Damage, PartitionReplica};

const PATIENCE: Duration = Duration::from_secs(1);
/// The most batches that one request gives up.
const MAX_DISCARDED: usize = 1000;

/// What came of fetching a batch again.
#[derive(PartialEq)]
pub enum Repair {
    Done,
    /// Every other copy is damaged too.
    Lost,
    /// A replica that may have the batch could not supply it.
    Later,
}

fn try_again(cause: impl Display) -> Reply {
    Reply {
        damage: Some(format!("nothing is given up, because {cause}; try again")),
        may_pass: true,
        ..Reply::default()
    }
}

impl PartitionReplica {
    fn siblings(&self) -> Vec<Source> {
        let replication = self.transfers.replication.upgrade();
        replication.map_or_else(Vec::new, |it| it.replicas().siblings(self.log.id))
    }

    /// Puts a question that `own` could not answer to each of the other replicas in turn.
    pub(crate) async fn borrow_answer(
        &self,
        kind: Option<question::Kind>,
        mut own: Reply,
    ) -> Reply {
        let kind = kind.map(|kind| match kind {
            question::Kind::Read(read) => question::Kind::Read(Read { wait_ms: 0, ..read }),
            other => other,
        });
        let question = Question { kind, alone: true };
        for sibling in self.siblings() {
            let reply = sibling.query(question.encode_to_vec().into()).await.ok();
            let has_it = |reply: &Reply| match kind {
                Some(question::Kind::Read(read)) => {
                    // The reader goes on here, and must not get a record from one replica whose tombstone the other has
                    // dropped.
                    let agrees =
                        |a: &Reply, b: &Reply| a.applied_horizon <= b.clean.max(read.offset);
                    reply.visible(read.isolation()).contains(&read.offset)
                        && agrees(&own, reply)
                        && agrees(reply, &own)
                }
                // A search must cover all that this replica would have.
                _ => {
                    reply.offsets().start == own.offsets().start
                        && reply.offsets().end >= own.offsets().end
                }
            };
            // A replica that is being refilled is among those that are asked, and must not wait for itself.
            let is_yet_to_copy_it = |reply: &Reply| matches!(kind, Some(question::Kind::Read(read)) if read.for_copy && reply.offsets().end <= read.offset);
            match reply.and_then(|reply| Reply::verified(reply).ok()) {
                Some(reply) if reply.damage.is_some() => own.may_pass |= reply.may_pass,
                Some(reply) if is_yet_to_copy_it(&reply) => {}
                Some(reply) if has_it(&reply) => {
                    let summary = own.summary;
                    return Reply { summary, ..reply };
                }
                _ => own.may_pass = true,
            }
        }
        let advice = match own.may_pass {
            true => {
                ", and no replica that is up has them; start the nodes that are down, and see `millrace cluster status`"
            }
            false => {
                ", and no healthy copy is left; read from after them, or give them up with `millrace topic discard`"
            }
        };
        own.damage = own.damage.map(|damage| damage + advice);
        own
    }

    /// Corrects a damaged batch's frame, or fetches the batch again.
    ///
    /// If neither can be done and its file `must_go`, a stand-in in another file takes its place and keeps its bytes.
    pub(crate) async fn repair(&self, row: Row, must_go: bool) -> Result<Repair, StoreError> {
        let bytes = match self.log.store.frames().leftover(row.location).await? {
            Leftover::Whole(frame) => return self.relocate(row, frame).await.and(Ok(Repair::Done)),
            Leftover::Damaged(bytes) => bytes,
        };
        let outcome = self.fetch_again(row).await?;
        if outcome == Repair::Done || !must_go {
            return Ok(outcome);
        }
        let mut stand_in = self.log.stand_in(row);
        // A bare header has no records to keep. Without it a stand-in keeps the size by which `passed_over` finds it.
        if bytes.len() > stand_in.payload.len() {
            stand_in.head = bytes;
        }
        self.relocate(row, stand_in).await.and(Ok(Repair::Lost))
    }

    /// Gives up the batches from `offset` on that no replica has intact, up to the first that one has.
    ///
    /// Their offsets become a gap, as after compaction. The other replicas copy the gap when they next try to repair theirs.
    pub(super) async fn discard_lost(&self, offset: Offset) -> Reply {
        self.try_discard(offset).await.unwrap_or_else(try_again)
    }

    /// Says whether this replica's frame at `offset` is damaged beyond what a repair can correct.
    pub(super) async fn confirm_loss(&self, offset: Offset) -> Reply {
        let is_lost = self.is_beyond_repair(offset).await.unwrap_or(false);
        Reply {
            is_lost,
            ..Reply::default()
        }
    }

    async fn is_beyond_repair(&self, offset: Offset) -> Result<bool, StoreError> {
        let _pin = self.log.store.pin();
        let rows = self
            .log
            .index
            .rows(offset, offset.saturating_add(1), 1)
            .await?;
        let Some(row) = rows.first() else {
            return Ok(false);
        };
        let leftover = self.log.store.frames().leftover(row.location).await?;
        Ok(matches!(leftover, Leftover::Damaged(_)))
    }

    async fn is_lost_everywhere(&self, row: Row) -> Result<bool, StoreError> {
        let kind = Some(question::Kind::Discard(row.base_offset));
        let question = Question { kind, alone: true }.encode_to_vec();
        for sibling in self.siblings() {
            let reply = sibling.query(question.clone().into()).await.ok();
            if !reply
                .and_then(|it| Reply::decode(it).ok())
                .is_some_and(|it| it.is_lost)
            {
                return Ok(false);
            }
        }
        self.is_beyond_repair(row.base_offset).await
    }

    async fn try_discard(&self, offset: Offset) -> Result<Reply, StoreError> {
        let _alone = self.log.compaction.suspend().await;
        let mut lost = Vec::<Row>::new();
        while lost.len() < MAX_DISCARDED {
            let offset = lost.last().map_or(offset, Row::end);
            let read = Read {
                offset,
                max_bytes: 1,
                ..Read::default()
            };
            let reply = self.answer(Some(question::Kind::Read(read))).await;
            if reply.damage.is_some() && reply.may_pass && lost.is_empty() {
                return Ok(reply);
            }
            let row = self.log.index.rows(offset, Offset::MAX, 1).await?;
            match row.first() {
                Some(&row)
                    if reply.damage.is_some()
                        && !reply.may_pass
                        && self.is_lost_everywhere(row).await? =>
                {
                    lost.push(row)
                }
                Some(_) if reply.damage.is_some() && lost.is_empty() => {
                    return Ok(try_again("a replica may yet repair them"));
                }
                _ => break,
            }
        }
        let Some((first, last)) = lost.first().zip(lost.last()) else {
            return Ok(Reply::default());
        };
        let offsets = first.base_offset..last.end();
        let gaps = lost
            .iter()
            .map(|&row| (row, Batch::empty(row.last_offset_delta)));
        if !self.log.rewrite(gaps.collect()).await? {
            return Ok(try_again("the batches were moved meanwhile"));
        }
        self.log.store.checkpoint().await?;
        *self.lost.lock() = None;
        tracing::warn!(
            "in replica {}, {}, and are given up on request",
            self.log.id,
            Damage::Offsets(offsets.clone())
        );
        Ok(Reply {
            discarded: Some(Span {
                start: offsets.start,
                end: offsets.end,
            }),
            ..Reply::default()
        })
    }

    async fn relocate(&self, row: Row, frame: Frame) -> Result<(), StoreError> {
        let _pin = self.log.store.pin();
        let copies = self.log.store.copy_forward(vec![frame]).await?;
        let moves = Vec::from_iter(copies.iter().map(|&copy| row.moved_to(copy)));
        self.log.index.replace(&moves).await?;
        // Reading a stand-in marks its new file corrupt, so the loss stays in the status and repairs go on.
        self.log.store.frames().read_intact(&copies).await.map(drop)
    }

    async fn fetch_again(&self, row: Row) -> Result<Repair, StoreError> {
        let offsets = row.base_offset..row.end();
        let mut outcome = Repair::Lost;
        // A pass of compaction gives way at once, but catching up does not.
        let Ok(_alone) = timeout(PATIENCE, self.log.compaction.suspend()).await else {
            return Ok(Repair::Later);
        };
        for sibling in self.siblings() {
            match self.transfers.refetch(&self.log, &sibling, row).await {
                Ok(()) => {
                    // A batch that is still lost is noted again in the next pass.
                    *self.lost.lock() = None;
                    METRICS.repaired_batches.inc();
                    return Ok(Repair::Done);
                }
                Err(TransferError::Store(error)) => return Err(error),
                Err(TransferError::Damaged(_)) => {}
                Err(_) => outcome = Repair::Later,
            }
        }
        let mut lost = self.lost.lock();
        let local_start = || self.log.index.local_start();
        if lost.as_ref().is_none_or(|it| it.end <= local_start()) {
            let damage = Damage::Offsets(lost.insert(offsets).clone());
            tracing::error!(
                "in replica {}, {damage}, and no other has supplied them; see `millrace cluster status`",
                self.log.id
            );
        }
        Ok(outcome)
    }
}
