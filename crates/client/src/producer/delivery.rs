//! The promise of a record's offset.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use crate::{Error, ErrorCode, Offset};

/// A batch's first offset, or why it has none. All of its records share one.
pub(super) type Receipt = Shared<oneshot::Receiver<Result<Offset, Error>>>;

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
    /// The partition that the record is going to.
    pub fn partition(&self) -> u32 {
        self.partition
    }
}

impl Future for Delivery {
    type Output = Result<Stored, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let base_offset = ready!(self.receipt.poll_unpin(cx)).map_err(|_| {
            let message =
                "the producer was dropped before the record was acknowledged; call `close` first";
            Error::refused(ErrorCode::Closed, message).with_doubt(true)
        })??;
        Poll::Ready(Ok(Stored {
            partition: self.partition,
            offset: base_offset + u64::from(self.index),
        }))
    }
}
