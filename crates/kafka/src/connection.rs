//! One client's requests and responses, in order.
//!
//! Writes are pipelined, so that they share an fsync (group commit). Any other request begins once the earlier
//! requests are answered, and nothing more is read until it has its own answer. This backpressure also bounds
//! what a client that reads nothing can make the node hold.

use std::future::ready;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use kafka_protocol::messages::ApiKey;
use millrace_broker::{Access, Arriving, Broker, Caller, LOGIN_TIMEOUT, SendBudget};
use millrace_pacing::LogEvery;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::call::{Client, Front};
use crate::fault::Fault;
use crate::frame::Pending;
use crate::request::Request;
use crate::versions::too_new;
use crate::{Ends, KafkaSettings, Listener, apis, frame, sasl, stranger};

/// The most unanswered writes of one connection, and their total size.
const MAX_PIPELINED: usize = 64;
const MAX_PIPELINED_BYTES: usize = 32 << 20;
/// A request that takes longer to arrive gives up its turn, so that a slow client holds up no other client.
const TURN_TO_ARRIVE: Duration = Duration::from_millis(50);
/// The largest frame from a client that has yet to log in.
const MAX_LOGIN_BYTES: usize = 16 << 10;

/// Serves one listener's `connections` until `stop` is cancelled and their writes are answered.
pub async fn serve<C>(
    broker: Arc<Broker>,
    settings: KafkaSettings,
    listener: Listener,
    connections: impl Stream<Item = io::Result<(Ends, Caller, C)>>,
    stop: CancellationToken,
) where
    C: AsyncRead + AsyncWrite + Send + 'static,
{
    let front = Arc::new(Front {
        broker,
        settings,
        listener,
        versions: apis::versions().collect(),
    });
    let mut connections = pin!(connections);
    let mut open = JoinSet::new();
    let warning = Arc::<LogEvery>::default();
    while let Some(Some(accepted)) = stop.run_until_cancelled(connections.next()).await {
        while open.try_join_next().is_some() {}
        let Ok((ends, caller, socket)) = accepted else {
            continue;
        };
        let client = Client::new(front.clone(), ends, caller);
        let stop = stop.clone();
        let warning = warning.clone();
        open.spawn(async move {
            let Err(fault) = converse(socket, client, stop).await else {
                return;
            };
            let remote = ends.remote;
            let is_routine = matches!(
                fault,
                Fault::Io(_) | Fault::Idle | Fault::Unwelcome | Fault::Failed(_)
            );
            if is_routine || !warning.is_due() {
                tracing::debug!("the Kafka client at {remote} is dropped: {fault}");
            } else {
                tracing::warn!("the Kafka client at {remote} is dropped: {fault}");
            }
        });
    }
    while open.join_next().await.is_some() {}
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite,
    client: Arc<Client>,
    stop: CancellationToken,
) -> Result<(), Fault> {
    let (input, output) = tokio::io::split(socket);
    let (queue, queued) = mpsc::channel(MAX_PIPELINED);
    let reading = async {
        let failures = queue.clone();
        // A fault is queued like a response, so that the earlier writes are answered first.
        if let Some(Err(fault)) = stop.run_until_cancelled(read(input, &client, queue)).await {
            _ = failures.send(async { Err(fault) }.boxed()).await;
        }
    };
    let caller = &client.caller;
    let max_idle = client.front.settings.max_idle;
    let writing = write(output, queued, &caller.send_budget, max_idle);
    // A fetch that waits does not touch the socket, and so would not notice that its connection is shed.
    let writing = caller.shed.run_until_cancelled(writing);
    let mut writing = pin!(writing.map(|written| written.unwrap_or(Ok(()))));
    tokio::select! {
        written = &mut writing => written,
        () = reading => writing.await,
    }
}

async fn read(
    input: impl AsyncRead + Unpin,
    client: &Arc<Client>,
    queue: mpsc::Sender<Pending>,
) -> Result<(), Fault> {
    let mut input = BufReader::new(input);
    let login = timeout(LOGIN_TIMEOUT, log_in(&mut input, client, &queue)).await;
    let Some(access) = login.map_err(|_| Fault::Stranger)?? else {
        return Ok(());
    };
    let front = &client.front;
    let budget = Arc::new(Semaphore::new(MAX_PIPELINED_BYTES));
    let mut revocation = access.revocation();
    loop {
        // A request counts against the receive budget until it is answered, and a write until the broker counts it.
        let mut arriving = client.caller.receive_budget.hold(0);
        let frame = tokio::select! {
            biased;
            ended = revocation.happens() => return Err(ended.into()),
            frame = read_in_turn(&mut input, front, &mut arriving) => frame?,
        };
        let (Some(frame), mut turn) = frame else {
            return Ok(());
        };
        let bytes = frame.len().min(MAX_PIPELINED_BYTES);
        // A connection that waits for its own answers must not hold a turn that another connection could use.
        if budget.available_permits() < bytes {
            turn = None;
        }
        let permit = budget.clone().acquire_many_owned(bytes as u32).await;
        take(
            Request::parse(frame)?,
            client,
            &access,
            &queue,
            turn,
            permit,
        )
        .await?;
        if let Some(overload) = client.writes.lock().overload.take() {
            // Later writes must not overtake the refused write. The client sends them all again, in order.
            return Err(overload.into());
        }
    }
}

/// Reads the next frame. While too many writes wait for memory budget, a write stays in the socket (backpressure).
/// Such a frame is returned with its turn to write.
async fn read_in_turn<'a>(
    input: &mut BufReader<impl AsyncRead + Unpin>,
    front: &'a Front,
    arriving: &mut Arriving,
) -> Result<(Option<Bytes>, Option<SemaphorePermit<'a>>), Fault> {
    let length = match *input.fill_buf().await? {
        // The key of Produce is 0.
        [a, b, c, d, 0, 0, ..] => Some(u32::from_be_bytes([a, b, c, d])),
        _ => None,
    };
    let max_bytes = front.settings.max_request_bytes;
    let mut frame = pin!(frame::read(input, max_bytes, arriving));
    if let Some(length) = length {
        let turn = front.broker.turn_to_write(length as usize).await;
        if let Ok(frame) = timeout(TURN_TO_ARRIVE, &mut frame).await {
            return Ok((frame?, turn));
        }
    }
    Ok((frame.await?, None))
}

/// Serves only the requests of a login, until the client has logged in. Returns `None` if the client has finished.
async fn log_in(
    input: &mut (impl AsyncRead + Unpin),
    client: &Arc<Client>,
    queue: &mpsc::Sender<Pending>,
) -> Result<Option<Access>, Fault> {
    let broker = &client.front.broker;
    if !client.front.listener.has_sasl {
        let anonymous = broker.authenticator.anonymous(&client.caller).await?;
        return Ok(Some(Access::new(broker, anonymous)));
    }
    loop {
        if let Some(outcome) = client.login.lock().outcome() {
            return outcome.map(Some);
        }
        let mut arriving = client.caller.receive_budget.hold(0);
        let frame = match frame::read(input, MAX_LOGIN_BYTES, &mut arriving).await {
            Ok(Some(frame)) => frame,
            Err(Fault::TooLarge(_)) => return Err(Fault::Stranger),
            ended => return ended.map(|_| None),
        };
        let is_bare = client.login.lock().is_bare;
        let answer = if is_bare {
            let answer = sasl::authenticate(client, &frame).await;
            let answer = answer.map_err(|_| Fault::Unwelcome)?;
            let length = (answer.len() as u32).to_be_bytes();
            vec![[&length, answer.as_bytes()].concat().into()]
        } else {
            let access = Access::new(broker, broker.authenticator.stranger(&client.caller));
            let (call, api, body) = Request::parse(frame)?.into_call(client, access);
            stranger::answer_stranger(call, api, body).await?
        };
        _ = queue.send(ready(Ok(answer)).boxed()).await;
    }
}

/// Queues a request's response in order. Unless the request is a write, waits until it is answered.
///
/// `turn` is kept until the request has its place, and `permit` until it has its answer.
async fn take(
    request: Request,
    client: &Arc<Client>,
    access: &Access,
    queue: &mpsc::Sender<Pending>,
    turn: Option<SemaphorePermit<'_>>,
    permit: impl Send + 'static,
) -> Result<(), Fault> {
    let (call, api, body) = request.into_call(client, access.clone());
    let envelope = call.envelope;
    let pending = match body {
        Some(body) => (api.start)(call, body).await?,
        None => async move { call.encode(&too_new(&call)) }.boxed(),
    };
    drop(turn);
    let (answered, is_answered) = oneshot::channel::<()>();
    let pending = pending.inspect(move |_| drop((permit, answered)));
    _ = queue.send(pending.boxed()).await;
    if envelope.key != ApiKey::Produce {
        _ = is_answered.await;
    }
    Ok(())
}

async fn write(
    mut output: impl AsyncWrite + Unpin,
    mut queued: mpsc::Receiver<Pending>,
    send_budget: &SendBudget,
    max_idle: Duration,
) -> Result<(), Fault> {
    let idle = |_| Fault::Idle;
    while let Some(pending) = timeout(max_idle, queued.recv()).await.map_err(idle)? {
        let parts = pending.await?;
        let _unsent = send_budget.hold(parts.iter().map(Bytes::len).sum());
        let written = timeout(max_idle, frame::write(&mut output, &parts)).await;
        written.map_err(idle)??;
    }
    Ok(())
}
