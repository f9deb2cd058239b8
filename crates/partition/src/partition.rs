//! A partition as any node reaches it, whether or not that node leads it or holds a replica.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_error::{Error, ErrorKind};
use millrace_record::{Batch, Offset};
use millrace_replication::{AgreedClock, Answer, Command, GroupError, GroupId, Replication};
use prost::Message;
use tokio::sync::watch;

use crate::wire::{
    self, Chooser, Question, Reply, StreamRange, Summary, TransactionToken, command, outcome,
    question,
};
use crate::{AppendError, Isolation, PartitionReplica, PartitionStatus, ReadError, Seal};

/// A producer is forgotten once it has been quiet for this long, or this many others have written since.
const PRODUCER_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_PRODUCERS: u32 = 10_000;
/// No producer is forgotten sooner than this, which is longer than clients repeat a batch for by default. Instead,
/// a partition that remembers `MAX_RECENT_PRODUCERS` has new producers wait, as backpressure.
pub const MIN_PRODUCER_MEMORY: Duration = Duration::from_secs(15 * 60);
const MAX_RECENT_PRODUCERS: u32 = 100_000;
/// A read that has waited this long at the end needs no ReadIndex. A follower may take a while to hear of a commit.
const MIN_UNCONFIRMED_WAIT: Duration = Duration::from_secs(1);

/// What the sequence in a batch counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    /// The producer's records in this partition, as in Kafka.
    ByRecord,
    /// Like `ByRecord`, but producers with an id below this may continue a sequence from a deleted topic of this name.
    ByRecordOfName(i64),
    /// The producer's requests, whichever partitions they went to. A higher era may repeat one with other records.
    ByRequest(u32),
    /// The records of a published stream, whichever partitions they went to.
    ByStream(StreamRange),
}

/// How a batch came to its partition.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The topic's layout epoch, as the chooser knew it.
    pub layout_epoch: u32,
    /// Who picked the partition.
    pub chooser: Chooser,
}

/// What a partition checks beyond a batch's sequence. Below level 4 it must be the default, which is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checks {
    /// A hash of the records, which a repeat must have too.
    pub fingerprint: Option<u64>,
    /// While the producer has a transaction open in the partition, a batch that is not part of it is refused.
    pub keeps_to_transaction: bool,
    /// No producer is forgotten while it may still repeat a batch.
    pub keeps_recent_producers: bool,
}

/// A batch that a majority has fsynced.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    /// The batch's first offset.
    pub offset: Offset,
    /// The index of the batch's command in the Raft log.
    pub index: u64,
    /// For a repeat, the latest timestamp that the first attempt was stored with.
    pub first_timestamp: Option<i64>,
    /// What a published stream had stored before, if that overlaps the batch. The batch is then not stored.
    pub overlap: Option<StreamRange>,
}

/// Where a search by time landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// The record's offset, or the partition's end.
    pub offset: Offset,
    /// The record's timestamp, if there is a record.
    pub timestamp: Option<i64>,
}

/// One replica's high watermark and last stable offset. No leader has confirmed that nothing later is committed.
#[derive(Clone)]
pub struct Progress(watch::Receiver<Summary>, Isolation);

impl Progress {
    /// The first offset that can be read, and the one after the last.
    pub fn offsets(&self) -> Range<Offset> {
        self.0.borrow().visible(self.1)
    }

    /// The last stable offset, and the next to be written.
    pub fn ends(&self) -> (Offset, Offset) {
        let summary = self.0.borrow();
        (summary.stable(), summary.end_offset)
    }

    /// Whether a reader at `offset` is in range, and has to wait.
    pub fn holds_back(&self, offset: Offset) -> bool {
        self.0.borrow().holds_back(offset, self.1)
    }

    /// Resolves once the first offset and the [`ends`](Self::ends) are not these, or the replica has been removed.
    pub async fn moved_from(mut self, start: Offset, ends: (Offset, Offset)) {
        let has_moved = |summary: &Summary| {
            summary.visible(self.1).start != start || (summary.stable(), summary.end_offset) != ends
        };
        drop(self.0.wait_for(has_moved).await);
    }

    /// Resolves once `offset` can be read, or the replica has been removed.
    pub async fn reached(&mut self, offset: Offset) {
        let is_reached = |summary: &Summary| summary.visible(self.1).end > offset;
        drop(self.0.wait_for(is_reached).await);
    }
}

impl Reply {
    pub(crate) fn offsets(&self) -> Range<Offset> {
        self.visible(Isolation::Uncommitted)
    }

    pub(crate) fn visible(&self, isolation: Isolation) -> Range<Offset> {
        self.summary.unwrap_or_default().visible(isolation)
    }

    /// Decodes a replica's reply, and keeps its batches up to the first that fails its checksum.
    pub(crate) fn verified(encoded: Bytes) -> Result<Self, prost::DecodeError> {
        let mut reply = Self::decode(encoded)?;
        let is_damaged = |batch: &Bytes| Batch::parse(batch.clone()).is_err();
        if let Some(first) = reply.batches.iter().position(is_damaged) {
            reply.batches.truncate(first);
            if first == 0 {
                reply.damage = Some("another node has sent a damaged batch".into());
                reply.may_pass = true;
            }
        }
        Ok(reply)
    }

    fn checked(self) -> Result<Self, ReadError> {
        match self.damage {
            Some(damage) if self.may_pass => Err(ReadError::DamagedForNow(damage)),
            Some(damage) => Err(ReadError::Damaged(damage)),
            None => Ok(self),
        }
    }

    fn into_batches(self) -> Result<Vec<Batch>, ReadError> {
        let batches = self.batches.into_iter().map(Batch::from_trusted);
        batches
            .collect::<Result<_, _>>()
            .map_err(|error| ReadError::Damaged(error.to_string()))
    }
}

pub fn head(kind: command::Kind, token: Option<TransactionToken>) -> Bytes {
    let kind = Some(kind);
    wire::Command { kind, token }.encode_to_vec().into()
}

/// The time, and the limits on remembered producers.
pub fn limits(
    clock: &AgreedClock,
    keeps_recent_producers: bool,
) -> Result<wire::Append, GroupError> {
    let quiet_since = clock.ago(PRODUCER_EXPIRY);
    let time_ms = clock.stamp()?;
    let mut limits = wire::Append {
        time_ms,
        // Longer while the clocks are in doubt, so that no producer is forgotten early.
        producer_expiry_ms: time_ms.abs_diff(quiet_since),
        max_producers: MAX_PRODUCERS,
        ..wire::Append::default()
    };
    if keeps_recent_producers {
        let shorter_by = (PRODUCER_EXPIRY - MIN_PRODUCER_MEMORY).as_millis() as u64;
        limits.min_memory_ms = limits.producer_expiry_ms.saturating_sub(shorter_by);
        limits.max_recent_producers = MAX_RECENT_PRODUCERS;
        limits.keeps_timestamp = true;
    }
    Ok(limits)
}

/// The way to one partition.
#[derive(Clone)]
pub struct Partition {
    pub(crate) replication: Arc<Replication>,
    pub(crate) group: GroupId,
    isolation: Isolation,
}

impl Partition {
    /// The partition that `group` replicates.
    pub fn new(replication: Arc<Replication>, group: GroupId) -> Self {
        Self {
            replication,
            group,
            isolation: Isolation::Uncommitted,
        }
    }

    /// This partition, with reads, offsets and searches at an isolation level. The default is to see every record.
    pub fn isolated(self, isolation: Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// Appends a batch that has been admitted, and resolves once a majority has fsynced it.
    ///
    /// Batches are stored in the order of these calls. A repeat gets the offset of its first attempt.
    pub fn append(
        &self,
        batch: Batch,
        numbering: Numbering,
        routing: Routing,
        checks: Checks,
        token: Option<TransactionToken>,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Appended, AppendError>> + use<> {
        let (era, former_producers, stream) = match numbering {
            Numbering::ByRecord => (0, 0, None),
            Numbering::ByRecordOfName(below) => (0, below, None),
            Numbering::ByRequest(era) => (era, 0, None),
            Numbering::ByStream(range) => (0, 0, Some(range)),
        };
        let limits = limits(self.replication.clock(), checks.keeps_recent_producers);
        let append = limits.map(|limits| wire::Append {
            numbered_by_request: matches!(numbering, Numbering::ByRequest(_)),
            era,
            layout_epoch: routing.layout_epoch,
            chooser: routing.chooser.into(),
            // Without one, a request that shares a stream's producer id could pass for a repeat of this batch.
            fingerprint: checks.fingerprint.or(stream.map(|it| it.last_fingerprint)),
            stream,
            keeps_to_transaction: checks.keeps_to_transaction,
            former_producers,
            ..limits
        });
        let answer = append.map(|append| {
            let head = head(command::Kind::Append(append), token);
            let payload = batch.into_bytes();
            let command = Command { head, payload };
            self.replication
                .propose_within(self.group, command, timeout)
        });
        async {
            let answer = answer?.await?;
            let at = |offset, first_timestamp| Appended {
                offset,
                index: answer.index,
                first_timestamp,
                overlap: None,
            };
            match wire::Outcome::decode(answer.body).unwrap_or_default().kind {
                Some(outcome::Kind::BaseOffset(offset)) => Ok(at(offset, None)),
                Some(outcome::Kind::Repeat(it)) => Ok(at(it.base_offset, it.max_timestamp)),
                Some(outcome::Kind::Overlap(stored)) => Ok(Appended {
                    overlap: Some(stored),
                    ..at(0, None)
                }),
                Some(outcome::Kind::OutOfOrder(next)) => Err(AppendError::OutOfOrder(next)),
                Some(outcome::Kind::Reused(sequence)) => Err(AppendError::Reused(sequence)),
                Some(outcome::Kind::OutsideTransaction(_)) => Err(AppendError::OutsideTransaction),
                Some(outcome::Kind::Stale(oldest)) => Err(AppendError::Stale(oldest)),
                Some(outcome::Kind::Fenced(epoch)) => Err(AppendError::Fenced(epoch)),
                Some(outcome::Kind::Ended(_)) => Err(AppendError::Ended),
                Some(outcome::Kind::Crowded(_)) => Err(AppendError::Crowded),
                Some(outcome::Kind::Sealed(epoch)) => Err(AppendError::Sealed(epoch)),
                _ => Err(GroupError::Unknown.into()),
            }
        }
    }

    /// Removes the records before an offset. The call is idempotent.
    ///
    /// The answer is the first offset left and the index of the command, or an error if the offset is beyond the end.
    pub async fn trim(&self, before: Offset) -> Result<Result<(Offset, u64), Error>, GroupError> {
        let answer = self.propose(command::Kind::Trim(before)).await?;
        match wire::Outcome::decode(answer.body).unwrap_or_default().kind {
            Some(outcome::Kind::StartOffset(start)) => Ok(Ok((start, answer.index))),
            Some(outcome::Kind::Beyond(end)) => {
                let message =
                    format!("offset {before} is out of range; trim up to at most its end, {end}");
                Ok(Err(Error::new(ErrorKind::OffsetOutOfRange, message)))
            }
            _ => Err(GroupError::Unknown),
        }
    }

    /// Gives up the batches from `offset` on that no replica has intact, and returns their offsets, if there are any.
    pub async fn discard_lost(&self, offset: Offset) -> Result<Option<Range<Offset>>, ReadError> {
        let question = Some(question::Kind::Discard(offset));
        let discarded = self.ask_leader(question, true).await?.discarded;
        Ok(discarded.map(|span| span.start..span.end))
    }

    /// Lets the tombstones before an offset go.
    pub async fn raise_delete_horizon(&self, delete_horizon: Offset) -> Result<(), GroupError> {
        let command = command::Kind::DeleteHorizon(delete_horizon);
        self.propose(command).await.map(drop)
    }

    pub(crate) async fn propose(&self, kind: command::Kind) -> Result<Answer, GroupError> {
        let command = Command {
            head: head(kind, None),
            ..Command::default()
        };
        self.replication.propose(self.group, command).await
    }

    /// Committed batches, stamped, from the batch that holds `offset` or follows it, and the status of their replica.
    ///
    /// The batches come to at most `max_bytes`. A larger first batch is returned too, unless it `must_fit`.
    ///
    /// This node's replica serves what it has, if it is in sync or there is no leader. The leader confirms an empty
    /// answer with a ReadIndex, which makes "there is no such record" linearizable. Otherwise:
    ///
    /// 1. Nodes 1 and 2 commit offset 7, and the producer is acknowledged. Node 3 has not heard of the commit.
    /// 2. A reader who knows of that write asks node 3, a follower or a deposed leader, for offset 7 or 8.
    /// 3. Node 3 says that 7 is the end and 8 is out of range. The reader misses the record, or resets its position.
    ///
    /// Only a read that has waited [`MIN_UNCONFIRMED_WAIT`] at the end, while there is a leader, goes unconfirmed.
    pub async fn read(
        &self,
        offset: Offset,
        max_bytes: u32,
        must_fit: bool,
    ) -> Result<(Vec<Batch>, PartitionStatus), ReadError> {
        let finding = self.find(offset, max_bytes.max(1), must_fit, Duration::ZERO);
        let reply = finding.await?;
        let status = PartitionStatus::of(reply.summary.unwrap_or_default());
        Ok((reply.into_batches()?, status))
    }

    /// Whether there is anything to [`read`](Self::read). At the end the call waits up to `wait` for a batch.
    pub async fn has(&self, offset: Offset, wait: Duration) -> Result<bool, ReadError> {
        let reply = self.find(offset, 0, false, wait).await?;
        Ok(reply.visible(self.isolation).contains(&offset))
    }

    async fn find(
        &self,
        offset: Offset,
        max_bytes: u32,
        must_fit: bool,
        wait: Duration,
    ) -> Result<Reply, ReadError> {
        let read = |wait: Duration| {
            let wait_ms = wait.as_millis().try_into().unwrap_or(u32::MAX);
            Some(question::Kind::Read(wire::Read {
                offset,
                max_bytes,
                wait_ms,
                must_fit,
                for_copy: false,
                committed: self.isolation == Isolation::Committed,
            }))
        };
        // A replica that is far behind may hold records whose tombstones it never saw and the leader has dropped.
        let can_serve = |local: &Arc<PartitionReplica>| match self.replication.leader(self.group) {
            Some(leader) => leader.in_sync.contains(&self.replication.node()),
            None => offset < local.log.summary.borrow().visible(self.isolation).end,
        };
        let reply = match self.local().filter(can_serve) {
            Some(local) => local.answer(read(wait)).await.checked()?,
            None => self.ask_leader(read(wait), false).await?,
        };
        let holds_back = |summary: Summary| summary.holds_back(offset, self.isolation);
        let is_at_end = reply.summary.is_some_and(holds_back);
        let waited_at_end = wait >= MIN_UNCONFIRMED_WAIT
            && is_at_end
            && self.replication.leader(self.group).is_some();
        if reply.visible(self.isolation).contains(&offset) || waited_at_end {
            return Ok(reply);
        }
        // This node's replica may be a moment behind the reader, who then waits at the leader.
        let left = if is_at_end { Duration::ZERO } else { wait };
        let reply = self.ask_leader(read(left), true).await?;
        let offsets = reply.offsets();
        if offset < offsets.start || offset > offsets.end {
            return Err(ReadError::OutOfRange { offset, offsets });
        }
        Ok(reply)
    }

    /// The first offset that can be read and the next to be written, from a confirmed leader.
    pub async fn offsets(&self) -> Result<Range<Offset>, ReadError> {
        Ok(self.ask_leader(None, true).await?.visible(self.isolation))
    }

    /// Like [`offsets`](Self::offsets) if `confirmed`. Otherwise the answer is for display: cheap, but maybe stale.
    pub async fn look(&self, confirmed: bool) -> Result<Range<Offset>, ReadError> {
        Ok(self.summary(confirmed).await?.visible(self.isolation))
    }

    /// The partition's status, which is as fresh as the offsets of [`look`](Self::look).
    pub async fn status(&self, confirmed: bool) -> Result<PartitionStatus, ReadError> {
        Ok(PartitionStatus::of(self.summary(confirmed).await?))
    }

    async fn summary(&self, confirmed: bool) -> Result<Summary, ReadError> {
        let leader = self.replication.leader(self.group).filter(|_| !confirmed);
        let is_in_sync = leader.is_some_and(|it| it.in_sync.contains(&self.replication.node()));
        if let Some(own) = self.local().filter(|_| is_in_sync) {
            return Ok(*own.log.summary.borrow());
        }
        let reply = self.ask_leader(None, confirmed).await?;
        Ok(reply.summary.unwrap_or_default())
    }

    /// The first record whose timestamp is at least `timestamp`, from a confirmed leader.
    pub async fn search(&self, timestamp: i64) -> Result<Found, ReadError> {
        self.find_record(question::Kind::Timestamp(timestamp)).await
    }

    /// The first record with the latest timestamp, from a confirmed leader.
    pub async fn latest(&self) -> Result<Found, ReadError> {
        self.find_record(question::Kind::Latest(true)).await
    }

    /// The last term up to `term` that stored anything, and the offset after its records, from a confirmed leader.
    pub async fn term_end(&self, term: u64) -> Result<(u64, Offset), ReadError> {
        let question = Some(question::Kind::Term(term));
        let reply = self.ask_leader(question, true).await?;
        let end = reply.term_end.ok_or(GroupError::Unavailable)?;
        Ok((end.term, end.end_offset))
    }

    /// This node's replica's progress, if it has one.
    pub fn progress(&self) -> Option<Progress> {
        let summary = self.local()?.log.summary.subscribe();
        Some(Progress(summary, self.isolation))
    }

    pub(crate) fn local(&self) -> Option<Arc<PartitionReplica>> {
        self.replication.replicas().machine(self.group)
    }

    async fn find_record(&self, question: question::Kind) -> Result<Found, ReadError> {
        let reply = self.ask_leader(Some(question), true).await?;
        let end = reply.visible(self.isolation).end;
        let found = reply.found.filter(|found| found.offset < end);
        Ok(Found {
            offset: found.map_or(end, |found| found.offset),
            timestamp: found.map(|found| found.timestamp),
        })
    }

    pub(crate) async fn ask_leader(
        &self,
        kind: Option<question::Kind>,
        confirmed: bool,
    ) -> Result<Reply, ReadError> {
        let question = Question { kind, alone: false }.encode_to_vec().into();
        let asking = self
            .replication
            .query_leader(self.group, question, confirmed);
        let reply = Reply::verified(asking.await?);
        reply.map_err(|_| GroupError::Unavailable)?.checked()
    }

    /// How many records lie in `offsets`, apart from markers and those of transactions that have not committed.
    pub async fn count(&self, offsets: Range<Offset>) -> Result<u64, ReadError> {
        if offsets.is_empty() {
            return Ok(0);
        }
        let span = wire::Span {
            start: offsets.start,
            end: offsets.end,
        };
        let question = Some(question::Kind::Count(span));
        let local = self.local();
        let reply = match local.filter(|it| it.log.summary.borrow().end_offset >= offsets.end) {
            Some(local) => local.answer(question).await,
            None => self.ask_leader(question, false).await?,
        };
        // A replica that is damaged, or of an earlier release, gives no count.
        Ok(reply.count.unwrap_or(offsets.end - offsets.start))
    }

    /// Seals the partition. A repeat is safe, however late, and a seal for epoch 0 only shows that commands are taken.
    pub async fn seal(&self, seal: Seal) -> Result<PartitionStatus, GroupError> {
        PartitionStatus::after(self.propose(command::Kind::Seal(seal)).await?)
    }
}
