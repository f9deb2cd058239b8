//! Reads many partitions for one response, from this node's replicas. A wait ends with the commit that it waits for.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use millrace_budget::SendBudget;
use millrace_cluster::Topic;
use millrace_error::Error;
use millrace_partition::{Isolation, Progress};
use millrace_record::{Batch, Offset};
use tokio::time::{Instant, timeout_at};

use super::{Fetcher, Read};
use crate::plan;

/// On a crowded node a response waits this long for its turn, and then goes out empty. Only a live client asks again.
const WAIT_FOR_TURN: Duration = Duration::from_secs(1);
/// A response that has batches and waits for more looks this often whether the node needs their memory.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// A place to read from.
pub struct Wanted {
    /// The topic.
    pub topic: Arc<Topic>,
    /// The partition.
    pub partition: u32,
    /// The first offset.
    pub offset: Offset,
    /// The most to take from this partition, unless it gives the response's first batch and that is larger.
    pub max_bytes: usize,
}

/// When a response is ready.
#[derive(Clone, Copy, Debug)]
pub struct FetchLimits {
    /// The response waits until it has this much.
    pub min_bytes: usize,
    /// The response has no more than this, unless its first batch is larger.
    pub max_bytes: usize,
    /// The response waits no longer than this.
    pub max_wait: Duration,
    /// Which records are visible.
    pub isolation: Isolation,
}

/// What one partition had.
pub struct Gathered {
    /// The first offset that this node's replica holds.
    pub start: Offset,
    /// The last stable offset.
    pub stable: Offset,
    /// The high watermark: the offset after the last committed record.
    pub end: Offset,
    /// The first batch may begin before the offset that was wanted.
    pub batches: Vec<Batch>,
    /// Present if there was nothing to read.
    idle: Option<Progress>,
}

impl Gathered {
    /// If there was nothing to read, a future that resolves once another look would find anything different.
    pub fn until_changed(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let progress = self.idle.take()?;
        Some(progress.moved_from(self.start, (self.stable, self.end)))
    }
}

struct Part {
    isolation: Isolation,
    progress: Progress,
    next: Offset,
    bytes_left: usize,
    batches: Vec<Batch>,
}

/// The next of `waiting`, unless the deadline passes first, or the node needs the `held` bytes for other readers.
async fn next_news(
    waiting: &mut FuturesUnordered<impl Future<Output = usize>>,
    deadline: Instant,
    held: usize,
    send_budget: &SendBudget,
) -> Option<usize> {
    if held == 0 {
        return timeout_at(deadline, waiting.next()).await.ok()?;
    }
    while Instant::now() < deadline && !send_budget.is_crowded() {
        // Held afresh each time, because the client has not stalled: it has been sent nothing.
        let _held = send_budget.hold(held);
        let until = deadline.min(Instant::now() + LOOK_AGAIN);
        if let Ok(next) = timeout_at(until, waiting.next()).await {
            return next;
        }
    }
    None
}

impl Fetcher {
    /// Reads each of `wanted`, the first ones first. A failure or a partition with more than fits ends the wait.
    ///
    /// `allow` is asked before the wait, and before each read.
    pub async fn gather(
        &self,
        wanted: &[Wanted],
        limits: FetchLimits,
        send_budget: &SendBudget,
        allow: impl Fn(&Topic) -> Result<(), Error>,
    ) -> Vec<Result<Gathered, Error>> {
        let deadline = Instant::now() + limits.max_wait;
        let open =
            |it: &Wanted| allow(&it.topic).and_then(|()| self.open_part(it, limits.isolation));
        let mut parts = Vec::from_iter(wanted.iter().map(open));
        let has_news = |&index: &usize| {
            let part = parts[index].as_ref();
            part.map_or(true, |part| !part.progress.holds_back(part.next))
        };
        let (mut ready, mut idle): (Vec<_>, Vec<_>) = (0..parts.len()).partition(has_news);
        let mut waiting = FuturesUnordered::new();
        let mut total = 0;
        let mut is_cut_short = false;
        loop {
            let mut most = 0_usize;
            let mut max_batch_bytes = 0;
            for &index in ready.iter().filter(|&&index| parts[index].is_ok()) {
                let first_batch = wanted[index].topic.config.max_message_bytes();
                most = most.saturating_add(wanted[index].max_bytes.max(first_batch));
                max_batch_bytes = max_batch_bytes.max(first_batch);
            }
            let mut turn = None;
            if most > 0 {
                let most = most.min(limits.max_bytes.saturating_sub(total));
                // A response that has batches already must not hold them while waiting for a turn.
                let given_up = match total {
                    0 => Instant::now() + WAIT_FOR_TURN,
                    _ => Instant::now(),
                };
                match timeout_at(given_up, send_budget.turn(most, max_batch_bytes)).await {
                    Ok(given) => turn = Some(given),
                    Err(_) => break,
                }
            }
            let max_bytes = total + turn.as_ref().map_or(0, |turn| turn.bytes);
            for index in ready.drain(..) {
                let Ok(part) = &mut parts[index] else {
                    is_cut_short = true;
                    continue;
                };
                let end = part.progress.offsets().end;
                let wanted = &wanted[index];
                let is_current = || self.check_reads(&wanted.topic, wanted.partition);
                let space = max_bytes.saturating_sub(total);
                let read = match allow(&wanted.topic).and_then(|()| is_current()) {
                    Ok(()) => self.read_part(wanted, part, space, total == 0).await,
                    Err(denial) => Err(denial),
                };
                match read {
                    // The response is full. Reading on would search every other index for a batch that fits.
                    Ok(0) if total > 0 && space < part.bytes_left => {
                        is_cut_short = true;
                        break;
                    }
                    Ok(bytes) => {
                        total += bytes;
                        is_cut_short |= bytes == 0 || part.next < end;
                        idle.push(index);
                    }
                    Err(error) => (parts[index], is_cut_short) = (Err(error), true),
                }
            }
            drop(turn);
            if is_cut_short || total >= limits.min_bytes {
                break;
            }
            for index in idle.drain(..) {
                let Ok(part) = &parts[index] else { continue };
                let mut progress = part.progress.clone();
                let next = part.next;
                waiting.push(async move { progress.reached(next).map(|()| index).await });
            }
            let Some(first) = next_news(&mut waiting, deadline, total, send_budget).await else {
                break;
            };
            ready.push(first);
            let next_ready = || waiting.next().now_or_never().flatten();
            ready.extend(std::iter::from_fn(next_ready));
        }
        let finish = |part: Part| {
            let start = part.progress.offsets().start;
            let (stable, end) = part.progress.ends();
            // Asked last, so that a batch which is within those ends is never passed over.
            let is_idle = part.batches.is_empty() && part.progress.holds_back(part.next);
            Gathered {
                idle: is_idle.then_some(part.progress),
                start,
                stable,
                end,
                batches: part.batches,
            }
        };
        parts.into_iter().map(|part| part.map(finish)).collect()
    }

    /// Reads once, and returns the bytes read. Only the response's first batch may exceed `space` or the part's limit.
    async fn read_part(
        &self,
        wanted: &Wanted,
        part: &mut Part,
        space: usize,
        is_first: bool,
    ) -> Result<usize, Error> {
        let read = Read {
            topic: &wanted.topic,
            partition: wanted.partition,
            offset: part.next,
            max_bytes: u32::try_from(part.bytes_left.min(space)).unwrap_or(u32::MAX),
            isolation: part.isolation,
            must_fit: !is_first,
            waits_for_leader: false,
        };
        if read.max_bytes == 0 && read.must_fit {
            return Ok(0);
        }
        let started = Instant::now();
        let (batches, _) = self.read(read).await?;
        let bytes = self.count_served(read.topic, &batches, started.elapsed());
        part.next = batches.last().map_or(part.next, Batch::end_offset);
        part.bytes_left = part.bytes_left.saturating_sub(bytes);
        part.batches.extend(batches);
        Ok(bytes)
    }

    fn open_part(&self, wanted: &Wanted, isolation: Isolation) -> Result<Part, Error> {
        let plan = plan(&wanted.topic, wanted.partition)?;
        let partition = self.partitions.partition(plan).isolated(isolation);
        let elsewhere =
            || Error::unavailable("this node has no replica of the partition; ask its leader");
        Ok(Part {
            progress: partition.progress().ok_or_else(elsewhere)?,
            isolation,
            next: wanted.offset,
            bytes_left: wanted.max_bytes,
            batches: Vec::new(),
        })
    }
}
