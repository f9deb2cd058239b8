//! The consumer's own thread: it keeps a stream to some node, sends heartbeats, and runs the clock.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::{ConsumeRequest, Join, consume_response};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::membership::{MemberState, Membership};
use crate::node::Node;
use crate::pool::{NodePool, WARN_AFTER, retry_pause};
use crate::{Error, ErrorCode};

const TICK: Duration = Duration::from_millis(100);
const HEARTBEATS_PER_TIMEOUT: u32 = 10;
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A node that is silent for half the session timeout, or for this long, is given up for another.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

struct Driver {
    pool: NodePool,
    membership: Arc<Mutex<Membership>>,
    session_timeout: Duration,
    /// Heartbeats are numbered in milliseconds since this instant.
    started: boot_time::Instant,
}

/// Starts the thread. It ends once the consumer has closed, at `abandon`, or a close timeout after `dropped`.
pub fn start(
    pool: &NodePool,
    membership: Arc<Mutex<Membership>>,
    dropped: CancellationToken,
    abandon: CancellationToken,
) -> Result<(), Error> {
    let options = membership.lock().options.clone();
    let driver = Driver {
        pool: pool.apart(Uuid::new_v4().as_u128() as usize),
        membership,
        session_timeout: options.session_timeout,
        started: boot_time::Instant::now(),
    };
    let run = async move {
        let closing = async {
            dropped.cancelled().await;
            driver.membership.lock().close();
            sleep(options.close_timeout).await;
        };
        tokio::select! {
            () = abandon.cancelled() => {}
            () = closing => {}
            () = driver.keep_time() => {}
            never = driver.keep_attached() => match never {},
        }
    };
    let (ready, started) = std::sync::mpsc::sync_channel(1);
    let thread = std::thread::Builder::new().name("millrace-consumer".into());
    let spawned = thread.spawn(move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        match builder.enable_all().build() {
            Ok(runtime) => {
                _ = ready.send(Ok(()));
                runtime.block_on(run);
                // A name that is still being looked up must not keep the thread.
                runtime.shutdown_background();
            }
            Err(cause) => drop(ready.send(Err(cause))),
        }
    });
    spawned
        .and_then(|_| started.recv().unwrap_or(Ok(())))
        .map_err(|cause| {
            let message = format!("cannot start a consumer's thread: {cause}; see `ulimit -a`");
            Error::refused(ErrorCode::Other, message)
        })
}

impl Driver {
    /// Sends heartbeats and runs the membership's timers, until the consumer has closed.
    async fn keep_time(&self) {
        let period = LONGEST_HEARTBEAT_INTERVAL.min(self.session_timeout / HEARTBEATS_PER_TIMEOUT);
        let mut ticks = interval(TICK);
        let mut last_heartbeat = Instant::now();
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let mut membership = self.membership.lock();
            let now = Instant::now();
            if matches!(membership.state, MemberState::Closed(_)) {
                return;
            }
            if now + TICK > last_heartbeat + period {
                last_heartbeat = now;
                membership.heartbeat = Some(self.started.elapsed().as_millis() as u64);
                membership.stream.wake_by_ref();
            }
            membership.tick(now);
            // An application that is only waiting shows by asking again that it has not stalled.
            if membership.stalled_since.is_some() {
                membership.application.wake_by_ref();
            }
        }
    }

    async fn keep_attached(&self) -> Infallible {
        let mut failing_since = Instant::now();
        let mut warned = false;
        loop {
            poll_fn(|context| {
                let mut membership = self.membership.lock();
                membership.stream.clone_from(context.waker());
                match membership.state {
                    MemberState::Fenced(_) | MemberState::Closed(_) => Poll::Pending,
                    _ => Poll::Ready(()),
                }
            })
            .await;
            let ended = match self.pool.candidates() {
                Ok(nodes) => {
                    let ended = self.attach(&nodes[0]).await;
                    self.pool.demote(&nodes[0]);
                    ended
                }
                Err(bad_address) => Err(bad_address),
            };
            let pause = {
                let mut membership = self.membership.lock();
                if membership.lease.is_some()
                    || !membership.join.resume && membership.last_failure.is_none()
                {
                    (failing_since, warned) = (Instant::now(), false);
                }
                membership.detach(ended.err());
                membership.application.wake_by_ref();
                let mut pause = retry_pause();
                let failure = membership.last_failure.clone();
                match failure.map(|failure| failure.with_doubt(false)) {
                    Some(failure) if !failure.is_retriable() => {
                        membership.report(failure);
                        pause = WARN_AFTER;
                    }
                    Some(failure) if failing_since.elapsed() >= self.pool.timeout => {
                        membership.report(failure.after(self.pool.timeout));
                        failing_since = Instant::now();
                    }
                    Some(failure) if !warned && failing_since.elapsed() >= WARN_AFTER => {
                        tracing::warn!("{failure} (still trying)");
                        warned = true;
                    }
                    _ => {}
                }
                pause
            };
            sleep(pause).await;
        }
    }

    /// Runs one stream to its end.
    async fn attach(&self, node: &Node) -> Result<(), Error> {
        let patience =
            (self.session_timeout / 2).clamp(LONGEST_HEARTBEAT_INTERVAL, LONGEST_SILENCE);
        let silence = |_| Error::unreachable(&node.address, "no answer came");
        let asked = boot_time::Instant::now();
        let join = self.membership.lock().attach();
        let mut groups = node.groups();
        let call = timeout(patience, groups.consume(self.requests(join)));
        let mut responses = node.answer(call.await.map_err(silence)?)?;
        loop {
            let response = timeout(patience, responses.message()).await;
            let response = response.map_err(silence)?;
            let Some(response) = response.map_err(|status| node.failure(&status))? else {
                return Ok(());
            };
            let mut membership = self.membership.lock();
            match response.event {
                Some(consume_response::Event::Joined(joined)) => {
                    for address in &joined.addresses {
                        _ = self.pool.node(address);
                    }
                    (membership.has_joined, membership.join.resume) = (true, true);
                    membership.lease = Some(asked + self.session_timeout);
                    membership.last_failure = None;
                }
                Some(consume_response::Event::Lease(lease)) if membership.lease.is_some() => {
                    let ms = lease.heartbeat.saturating_add(lease.remaining_ms.into());
                    let until = self.started.checked_add(Duration::from_millis(ms));
                    membership.lease = membership.lease.max(until);
                }
                Some(event) => membership.receive(event),
                None => {}
            }
            membership.application.wake_by_ref();
        }
    }

    /// The messages of the stream that begins with `join`, made only as it can take them.
    fn requests(&self, join: Join) -> impl Stream<Item = ConsumeRequest> + use<> {
        let membership = self.membership.clone();
        let attachment = join.attachment;
        let mut queued = VecDeque::from([Request::Join(join)]);
        stream::poll_fn(move |context| {
            let mut membership = membership.lock();
            if membership.join.attachment != attachment {
                return Poll::Ready(None);
            }
            if queued.is_empty() {
                membership.stream.clone_from(context.waker());
                membership.requests(&mut queued);
            }
            match queued.pop_front() {
                None => Poll::Pending,
                request => Poll::Ready(Some(ConsumeRequest { request })),
            }
        })
    }
}
