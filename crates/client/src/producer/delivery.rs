//! The future that resolves to a record's offset.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use crate::{Error, ErrorCode, Offset};

/// What became of a batch. All of the batch's records wait on one receipt.
pub(super) type Receipt = Shared<oneshot::Receiver<Result<Fate, Error>>>;

#[derive(Clone, Debug)]
pub(super) enum Fate {
    /// The batch is stored from this offset on.
    Stored(Offset),
    /// A resize has moved the batch's records into other batches. These are their new deliveries.
    Moved(Arc<[Delivery]>),
}

impl Fate {
    pub fn of(received: <Receipt as Future>::Output) -> Result<Self, Error> {
        received.map_err(|_| {
            let message =
                "the producer was dropped before the record was acknowledged; call `close` first";
            Error::refused(ErrorCode::Closed, message).with_doubt(true)
        })?
    }
}

/// Where a record was stored. It is synced on a majority of the partition's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Stored {
    /// The partition.
    pub partition: u32,
    /// The record's place in it.
    pub offset: Offset,
}

/// Resolves when a record is acknowledged, or has failed for good. Within a partition they resolve in order.
///
/// The record is sent whether or not this is polled or kept.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(super) receipt: Receipt,
    pub(super) partition: u32,
    pub(super) index: u32,
}

impl Delivery {
    pub(super) fn failed(partition: u32, error: Error) -> Self {
        let (resolve, receipt) = oneshot::channel();
        _ = resolve.send(Err(error));
        Self {
            receipt: receipt.shared(),
            partition,
            index: 0,
        }
    }

    /// The partition that the record is going to, unless a resize comes first. [`Stored`] says where it went.
    pub fn partition(&self) -> u32 {
        self.partition
    }
}

impl Future for Delivery {
    type Output = Result<Stored, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            match Fate::of(ready!(self.receipt.poll_unpin(cx)))? {
                Fate::Moved(deliveries) => *self = deliveries[self.index as usize].clone(),
                Fate::Stored(first) => {
                    let partition = self.partition;
                    let offset = first + u64::from(self.index);
                    return Poll::Ready(Ok(Stored { partition, offset }));
                }
            }
        }
    }
}
