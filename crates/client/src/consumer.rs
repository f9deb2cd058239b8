//! A member of a consumer group.
//!
//! The application and a thread of the consumer's own share one `Membership`. The thread runs `driver`, which keeps a
//! stream to some node, so heartbeats go on whatever the application does to its runtime.

mod commands;
mod driver;
mod events;
mod holdings;
mod membership;
mod options;
mod traffic;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use millrace_proto::v1;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::events::{CloseError, Event};
pub use self::options::{Assignor, CommitMode, ConsumerOptions};

use self::membership::Membership;
use crate::pool::NodePool;
use crate::{Admin, Error, ErrorCode, Offset, StartAt, StoredRecord, TopicPartition};

/// Reads its assigned partitions, each in order. It is also a [`Stream`] of what [`next`](Self::next) returns.
///
/// A record counts as finished once the application asks for the next record or event, commits, or closes. When a node
/// fails it goes on through another and keeps its partitions, and it hands out nothing in between. It holds up to
/// 32 responses of about 1 MiB.
///
/// Dropping it closes it in the background, without finishing the record in hand.
pub struct Consumer {
    pool: NodePool,
    membership: Arc<Mutex<Membership>>,
    /// Starts the time that the driver has left for closing.
    _dropped: DropGuard,
    abandon: CancellationToken,
}

impl Consumer {
    pub(crate) async fn join(
        pool: &NodePool,
        group: &str,
        topics: Vec<String>,
        options: ConsumerOptions,
    ) -> Result<Self, Error> {
        let mut membership = Membership::new(group, topics, options);
        membership.join.isolation = pool.isolation as i32;
        let membership = Arc::new(Mutex::new(membership));
        let dropped = CancellationToken::new();
        let abandon = CancellationToken::new();
        driver::start(pool, membership.clone(), dropped.clone(), abandon.clone())?;
        let consumer = Self {
            pool: pool.clone(),
            membership,
            _dropped: dropped.drop_guard(),
            abandon,
        };
        let joined = poll_fn(|context| consumer.lock().poll_joined(context)).await;
        joined.inspect_err(|_| consumer.abandon.cancel())?;
        Ok(consumer)
    }

    /// The next record. It waits for as long as there is none. Cancel-safe.
    ///
    /// It fails if a partition cannot be read, or no node has served the consumer for the client's timeout. Calling it
    /// again goes on. A partition whose failure is not retriable stays stopped until a [`seek`](Self::seek).
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        poll_fn(|context| self.poll_record(context)).await
    }

    /// Like [`next`](Self::next), with changes of the consumer's partitions as well. Changes come before any waiting record.
    pub async fn next_event(&mut self) -> Result<Event, Error> {
        poll_fn(|context| self.lock().poll_event(context)).await
    }

    /// The record that follows the one in hand, if it came in the same response. It finishes nothing.
    ///
    /// Use it to process several records together. They are all finished at once.
    pub fn more(&mut self) -> Option<StoredRecord> {
        self.lock().more()
    }

    /// Takes back the records in hand, so that they are not finished and are handed out again.
    pub fn put_back(&mut self) {
        self.lock().put_back();
    }

    /// Commits every record handed out so far, and resolves once a majority has synced that.
    ///
    /// It fails with [`ErrorCode::MemberFenced`] if the consumer has lost its partitions and has not said so yet.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.commit_these(None).await
    }

    /// Commits the next offset to read in each of these partitions, all or none. Meant for [`CommitMode::Manual`].
    pub async fn commit_offsets(
        &mut self,
        offsets: impl IntoIterator<Item = (TopicPartition, Offset)>,
    ) -> Result<(), Error> {
        self.commit_these(Some(offsets.into_iter().collect())).await
    }

    /// Reads one of its partitions from `place`, and returns the offset. Cancel-safe.
    pub async fn seek(
        &mut self,
        partition: &TopicPartition,
        place: StartAt,
    ) -> Result<Offset, Error> {
        let position = self.lock().holdings.owned(partition)?.position;
        let admin = Admin::new(self.pool.clone());
        let find = |place| admin.find_offset(&partition.topic, partition.partition, place);
        let offset = match place {
            StartAt::Offset(offset) if offset <= position => offset,
            StartAt::Offset(offset) => match find(StartAt::End).await?.offset {
                end if end >= offset => offset,
                end => {
                    let message = format!(
                        "offset {offset} is out of range: {partition} ends at {end}; seek to at most that"
                    );
                    return Err(Error::refused(ErrorCode::OffsetOutOfRange, message));
                }
            },
            place => find(place).await?.offset,
        };
        self.lock().seek(partition, offset).map(|()| offset)
    }

    /// Hands out no more of a partition's records until [`resume`](Self::resume). The consumer still owns it.
    pub fn pause(&mut self, partition: &TopicPartition) -> Result<(), Error> {
        self.lock().set_paused(partition, true)
    }

    /// Goes on with a paused partition, after the last record handed out.
    pub fn resume(&mut self, partition: &TopicPartition) -> Result<(), Error> {
        self.lock().set_paused(partition, false)
    }

    /// Each partition that the application has been assigned, and the next offset that it will get from it.
    pub fn positions(&self) -> Vec<(TopicPartition, Offset)> {
        self.lock().holdings.positions()
    }

    /// Its id in the group. It takes a new one after it has been fenced.
    pub fn member_id(&self) -> String {
        self.lock().join.member_id.clone()
    }

    /// Commits every record handed out, unless commits are manual, and leaves. Its partitions move at once.
    ///
    /// It gives up at the [close timeout](ConsumerOptions::close_timeout).
    pub async fn close(self) -> Result<(), CloseError> {
        let close_timeout = {
            let mut membership = self.lock();
            membership.holdings.finish();
            membership.close();
            membership.options.close_timeout
        };
        let closed = poll_fn(|context| self.lock().poll_closed(context));
        let closed = timeout(close_timeout, closed).await;
        self.abandon.cancel();
        closed.unwrap_or_else(|_| {
            let cause = self.timed_out(close_timeout).with_doubt(true);
            let uncommitted = self.lock().uncommitted();
            Err(CloseError { cause, uncommitted })
        })
    }

    /// The request that commits a partition's position in a transaction. It waits until the consumer has a stream.
    pub(crate) async fn offsets_request(
        &self,
        partition: &TopicPartition,
    ) -> Result<v1::SendOffsetsRequest, Error> {
        let request = poll_fn(|context| self.lock().poll_offsets_request(context, partition));
        let request = timeout(self.pool.timeout, request).await;
        request.unwrap_or_else(|_| Err(self.timed_out(self.pool.timeout)))
    }

    async fn commit_these(
        &mut self,
        offsets: Option<Vec<(TopicPartition, Offset)>>,
    ) -> Result<(), Error> {
        let answer = self.lock().commit(offsets)?;
        match timeout(self.pool.timeout, answer).await {
            Ok(Ok(answer)) => answer,
            _ => Err(self.timed_out(self.pool.timeout).with_doubt(true)),
        }
    }

    /// Explains why the coordinator has not answered within `waited`.
    fn timed_out(&self, waited: Duration) -> Error {
        let message = "the coordinator did not answer; see `millrace cluster status`";
        let silence = || Error::retriable(ErrorCode::NotConfirmed, message);
        let failure = self.lock().last_failure.clone();
        failure.unwrap_or_else(silence).after(waited)
    }

    fn poll_record(&self, context: &mut Context<'_>) -> Poll<Result<StoredRecord, Error>> {
        let mut membership = self.lock();
        loop {
            if let Event::Record(record) = ready!(membership.poll_event(context))? {
                return Poll::Ready(Ok(record));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Membership> {
        self.membership.lock()
    }
}

impl Stream for Consumer {
    type Item = Result<StoredRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_record(context).map(Some)
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("member_id", &self.member_id())
            .finish_non_exhaustive()
    }
}
