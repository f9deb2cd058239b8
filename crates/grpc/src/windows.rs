//! Measures what lies in HTTP/2's receive windows, which hyper does not show: the DATA frames that have come off a
//! socket, less those that calls have read.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use hyper::body::Frame;
use millrace_broker::{Behind, Unread};
use tonic::Status;
use tonic::body::Body;

const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
/// Roughly what it takes to queue a frame, so that a window of tiny ones is counted too.
const QUEUED_FRAME_BYTES: usize = 256;

fn cost(payload_bytes: usize) -> usize {
    match payload_bytes {
        0 => 0,
        bytes => bytes + QUEUED_FRAME_BYTES,
    }
}

/// Follows the frames that a client sends.
pub struct DataFrames {
    /// What has arrived of the next frame's header.
    header: Vec<u8>,
    /// What is left of the present frame.
    left: usize,
    /// The present frame's cost. It counts once the frame is whole, because no call can read the frame before.
    cost: usize,
}

impl Default for DataFrames {
    fn default() -> Self {
        Self {
            header: Vec::with_capacity(HEADER_BYTES),
            left: PREFACE_BYTES,
            cost: 0,
        }
    }
}

impl DataFrames {
    /// Takes the connection's next bytes, and returns the cost of the DATA frames that they complete.
    pub fn count(&mut self, mut bytes: &[u8]) -> usize {
        let mut total = 0;
        loop {
            let skipped = self.left.min(bytes.len());
            bytes.advance(skipped);
            self.left -= skipped;
            if self.left > 0 {
                return total;
            }
            total += std::mem::take(&mut self.cost);
            let missing = HEADER_BYTES - self.header.len();
            let (part, rest) = bytes.split_at(missing.min(bytes.len()));
            self.header.extend(part);
            let Some(&[high, middle, low, kind, ..]) = self.header.first_chunk::<HEADER_BYTES>()
            else {
                return total;
            };
            self.left = u32::from_be_bytes([0, high, middle, low]) as usize;
            self.cost = if kind == DATA { cost(self.left) } else { 0 };
            self.header.clear();
            bytes = rest;
        }
    }
}

/// A request's body that tells its connection's account what it has read, and whether more may be waiting.
pub struct Metered {
    body: Body,
    arrival: Arc<Arrival>,
}

/// Hears of a call's new frames, even if the call has stopped asking for them.
struct Arrival {
    unread: Unread,
    behind: Mutex<Option<Behind>>,
    reader: AtomicWaker,
}

impl Arrival {
    fn set_behind(&self, is_behind: bool) {
        if let Ok(mut behind) = self.behind.lock() {
            *behind = is_behind.then(|| self.unread.behind());
        }
    }
}

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        self.set_behind(true);
        self.reader.wake();
    }
}

impl Metered {
    pub fn wrap(body: Body, unread: Unread) -> Body {
        let arrival = Arc::new(Arrival {
            behind: Some(unread.behind()).into(),
            unread,
            reader: AtomicWaker::new(),
        });
        Body::new(Self { body, arrival })
    }
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, arrival } = self.get_mut();
        arrival.reader.register(context.waker());
        // Cleared before the poll, or a frame that arrived just after the poll would be forgotten.
        arrival.set_behind(false);
        let waker = Waker::from(arrival.clone());
        let next = Pin::new(body).poll_frame(&mut Context::from_waker(&waker));
        if let Poll::Ready(Some(Ok(frame))) = &next {
            arrival.set_behind(true);
            let bytes = frame.data_ref().map_or(0, Bytes::len);
            arrival.unread.take(cost(bytes));
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_frame_counts_once_it_is_whole_however_reads_cut_it() {
        let frame = |kind: u8, length: u16| {
            let [high, low] = length.to_be_bytes();
            let header = vec![0, high, low, kind, 0, 0, 0, 0, 1];
            [header, vec![0; length.into()]].concat()
        };
        let frames = [
            frame(4, 0),
            frame(1, 30),
            frame(DATA, 300),
            frame(DATA, 0),
            frame(DATA, 2),
        ];
        let sent = [vec![7; PREFACE_BYTES], frames.concat()].concat();
        for read_bytes in 1..sent.len() {
            let (mut frames, (early, last)) =
                (DataFrames::default(), sent.split_at(sent.len() - 1));
            let counted: usize = early.chunks(read_bytes).map(|it| frames.count(it)).sum();
            assert_eq!((counted, frames.count(last)), (cost(300), cost(2)));
        }
    }
}
