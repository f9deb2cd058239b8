//! The answering end of a channel, which never waits for one Raft group before reading the next request.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use millrace_pacing::next_tick;
use millrace_record::{NodeId, is_planted, now_ms};
use millrace_store::ReplicaId;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use crate::peers::framing::{
    Incoming, MAX_MESSAGE_BYTES, PREFACE, damaged, greet, send, warn_of_damage,
};
use crate::peers::{Link, MAX_PENDING, Peers, STARTING, VERSIONS, pieces, relay, snapshots};
use crate::repair::{ReplicaRepair, lend_entries};
use crate::replica::Replica;
use crate::wire::{self, Farewell, Hello, PeerRefusal, Reply, Request, reply, request};
use crate::{Answer, Command, GroupError, GroupRecovery, Replication};

/// How long a new channel may take to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Heartbeats sent in the time after which a silent node is down.
const HEARTBEATS_PER_TIMEOUT: u32 = 5;

/// Answers a connection to the peer address that begins with [`PREFACE`], until it fails or its peer is dropped.
pub async fn serve_peer(
    replication: Arc<Replication>,
    socket: impl AsyncRead + AsyncWrite + Send + 'static,
) -> io::Result<()> {
    let (input, output) = tokio::io::split(socket);
    let (hello, requests) = tokio::time::timeout(HELLO_TIMEOUT, hear_hello(input)).await??;
    let runtimes = &replication.peers.runtimes;
    let heartbeat_runtime = hello.heartbeats.then(|| runtimes.heartbeats.clone());
    let serving = async move {
        if hello.is_for_relay && !is_planted("no-relay") {
            let caller = tokio::io::join(requests.into_socket(), output);
            return relay::serve(&replication.peers, hello, caller).await;
        }
        serve_channel(replication, hello, requests, output).await
    };
    match heartbeat_runtime {
        Some(runtime) => AbortOnDropHandle::new(runtime.spawn(serving)).await?,
        None => serving.await,
    }
}

async fn serve_channel(
    replication: Arc<Replication>,
    hello: Hello,
    requests: Incoming<impl AsyncRead + Send + Unpin>,
    mut output: impl AsyncWrite + Send + Unpin,
) -> io::Result<()> {
    let link = match admit(&replication.peers, &hello) {
        Ok(link) => link,
        Err(farewell) => {
            let farewell = unasked(reply::Body::Farewell(farewell));
            return greet(&mut output, farewell).await;
        }
    };
    link.heard_from.notify_waiters();
    greet(&mut output, unasked(reply::Body::Welcome(VERSIONS))).await?;

    let framing = requests.framing();
    let from = link.peer.node;
    let requests = requests.all(MAX_MESSAGE_BYTES);
    let requests = requests.and_then(|request| ready(verify_batches(request, from)));
    let requests = requests.inspect_err(|cause| {
        if cause.kind() == io::ErrorKind::InvalidData {
            warn_of_damage(from);
        }
    });
    let replies = requests.map_ok(|request: Request| {
        let id = request.id;
        handle(&replication, from, request).map(move |result| {
            let body = Some(result.unwrap_or_else(refusal));
            Ok(Reply { id, body })
        })
    });
    let start_heartbeats = || heartbeats(replication.peers.clone());
    let heartbeats = stream::iter(hello.heartbeats.then(start_heartbeats)).flatten();
    let replies = replies.try_buffer_unordered(MAX_PENDING);
    let all = stream::select(heartbeats.map(Ok), replies);
    let all = all.scan((), |(), reply| ready(reply.ok())).boxed();
    let sent = link.dropped.run_until_cancelled(send(output, framing, all));
    sent.await.unwrap_or(Ok(()))
}

async fn hear_hello<R: AsyncRead + Unpin>(mut input: R) -> io::Result<(Hello, Incoming<R>)> {
    let mut preface = [0; PREFACE.len()];
    input.read_exact(&mut preface).await?;
    if &preface == PREFACE
        && let (first, requests) = Incoming::open::<Request>(input).await?
        && let Some(request::Body::Hello(hello)) = first.body
    {
        return Ok((hello, requests));
    }
    Err(io::Error::other("it did not say hello"))
}

/// Keeps a damaged batch from its replica.
///
/// A forwarded write ends the channel, or the writes behind it would overtake its repeat. An append loses its body, and
/// is refused and sent again: a leader of an earlier release may have stored the damage, and would end every channel.
fn verify_batches(mut request: Request, from: NodeId) -> io::Result<Request> {
    if request.has_damaged_batch() {
        let Some(request::Body::Append(_)) = request.body.take() else {
            return Err(damaged());
        };
        warn_of_damage(from);
    }
    Ok(request)
}

fn admit(peers: &Peers, hello: &Hello) -> Result<Arc<Link>, Farewell> {
    if peers.is_found_out_by(hello) {
        return Err("its data folder is an older copy".into());
    }
    let joined = peers.joined.get().ok_or(STARTING)?;
    let link = peers.link(NodeId(hello.from_node));
    if let Some(reason) = peers.objection(joined.cluster, link.as_deref(), hello) {
        return Err(Farewell {
            reason,
            is_objection: true,
        });
    }
    Ok(link.ok_or("it has not heard of this node")?)
}

fn unasked(body: reply::Body) -> Reply {
    let body = Some(body);
    Reply { id: 0, body }
}

/// A heartbeat at once, then one at each change of this node's claims and at each interval.
fn heartbeats(peers: Arc<Peers>) -> impl Stream<Item = Reply> {
    let news = peers.leaders.listen();
    news.arrived.notify_one();
    stream::unfold(
        (peers, news, Bytes::new(), None),
        |(peers, news, reported, told_health)| async move {
            tokio::select! {
                () = news.arrived.notified() => {}
                () = next_tick(peers.settings.node_timeout / HEARTBEATS_PER_TIMEOUT) => {}
            }
            let report = peers.report.lock().clone();
            let health = peers.health.report();
            let is_told = told_health.is_some_and(|told| Arc::ptr_eq(&told, &health));
            let routes = peers.routes_of(peers.node).into_iter();
            let body = match peers.is_up(peers.node) {
                true => reply::Body::Heartbeat(wire::Heartbeat {
                    full: peers.is_full(peers.node),
                    retiring: peers.is_retiring(peers.node),
                    opening: peers.is_opening(peers.node),
                    damaged: peers.is_damaged(peers.node),
                    report: (report != reported).then(|| report.clone()),
                    clock_ms: Some(now_ms()),
                    synced: peers.witness.own_point(),
                    health: (!is_told).then(|| (*health).clone()),
                    routes: routes.map(|(peer, route)| route.encode(peer)).collect(),
                    ..peers.leaders.tell(&news)
                }),
                false => reply::Body::Farewell("its disk is stuck".into()),
            };
            Some((unasked(body), (peers, news, report, Some(health))))
        },
    )
}

/// Appends and proposals are queued before this returns, which keeps their order.
fn handle(
    replication: &Arc<Replication>,
    from: NodeId,
    request: Request,
) -> BoxFuture<'static, Result<reply::Body, GroupError>> {
    let id = ReplicaId(request.replica);
    let (replica, body) = match (replication.replicas.replica(id), request.body) {
        (_, Some(request::Body::Piece(wanted))) => {
            let piece = replication.peers.loans.piece(&wanted);
            return ready(piece.map(reply::Body::Piece)).boxed();
        }
        (replica, Some(request::Body::FetchSnapshot(_))) => {
            let snapshot = snapshot_of(replica, replication.replicas.repair(id));
            return apart(async move {
                pieces::whole(snapshot.await?, from).map(reply::Body::Snapshot)
            });
        }
        (replica, Some(request::Body::FetchFirstPiece(_))) => {
            let snapshot = snapshot_of(replica, replication.replicas.repair(id));
            let peers = replication.peers.clone();
            return apart(async move {
                let first_piece = peers.loans.lend((from, id), snapshot.await?);
                Ok(reply::Body::Snapshot(first_piece))
            });
        }
        (_, Some(request::Body::Recall(first))) => {
            return apart(lend_entries(replication.peers.store.clone(), id, first));
        }
        (Some(replica), Some(body)) => (replica, body),
        (None, Some(body)) if let Some(repair) = replication.replicas.repair(id) => {
            return apart(async move { repair.lend(body).await });
        }
        _ => return ready(Err(GroupError::Unavailable)).boxed(),
    };
    let answer = |Answer { index, body }| reply::Body::Answer(wire::Answer { index, body });
    match body {
        request::Body::Append(_)
        | request::Body::PreVote(_)
        | request::Body::Vote(_)
        | request::Body::HandOver(_)
        | request::Body::Snapshot(_)
        | request::Body::FirstPiece(_)
            if replica.has_regressed() =>
        {
            ready(Err(GroupError::Unavailable)).boxed()
        }
        request::Body::Append(append) => replica.append(append),
        request::Body::Proposal(proposal) => {
            let head = proposal.command;
            let payload = proposal.payload;
            let proposed = replica.propose(Command { head, payload }, None);
            proposed.map_ok(answer).boxed()
        }
        request::Body::PreVote(candidacy) => {
            async move { replica.pre_vote(from, candidacy).await }.boxed()
        }
        request::Body::Vote(candidacy) => async move { replica.vote(candidacy).await }.boxed(),
        request::Body::HandOver(hand_over) => {
            async move { replica.take_over(hand_over).await }.boxed()
        }
        request::Body::Snapshot(snapshot) | request::Body::FirstPiece(snapshot) => {
            apart(async move {
                let snapshot = snapshots::complete(&replica.peers, from, snapshot).await;
                let snapshot = snapshot.ok_or(GroupError::Unavailable)?;
                replica.install(from, snapshot).await
            })
        }
        request::Body::Query(query) => apart(async move {
            let answered = replica.query(query.question, query.confirmed).await;
            answered.map(answer)
        }),
        request::Body::AwaitIndex(index) => {
            async move { replica.await_index(index).await.map(answer) }.boxed()
        }
        request::Body::AwaitCopies(wanted) => {
            // The caller gives up as soon, and its request must not keep a place on the channel after that.
            let replication = replication.clone();
            async move {
                let copied = replica.await_copies(wanted);
                let copied = replication.while_in_sync(replica.group, wanted, copied);
                copied.await.map(answer)
            }
            .boxed()
        }
        request::Body::Inquire(_) => {
            ready(replica.log_report().map(reply::Body::LogReport)).boxed()
        }
        request::Body::Rewind(_) => {
            apart(async move { replica.rewind().await.map(reply::Body::LogReport) })
        }
        request::Body::Revival(revival) => GroupRecovery(replication)
            .restart_alone(replica, revival)
            .map_ok(answer)
            .boxed(),
        request::Body::Regressed(_) => {
            replica.note_regression();
            ready(Ok(answer(Answer::default()))).boxed()
        }
        request::Body::Hello(_)
        | request::Body::Fill(_)
        | request::Body::Recall(_)
        | request::Body::Piece(_)
        | request::Body::FetchSnapshot(_)
        | request::Body::FetchFirstPiece(_) => ready(Err(GroupError::Unavailable)).boxed(),
    }
}

/// The state of a replica that runs, or that is being repaired.
async fn snapshot_of(
    replica: Option<Arc<Replica>>,
    repair: Option<Arc<ReplicaRepair>>,
) -> Result<wire::Snapshot, GroupError> {
    match (replica, repair) {
        (Some(replica), _) => replica.lend_snapshot().await,
        (None, Some(repair)) => repair.snapshot().await.ok_or(GroupError::Unavailable),
        (None, None) => Err(GroupError::Unavailable),
    }
}

/// Runs work that takes turns with others in its own task, because a channel whose peer reads nothing is not polled.
fn apart(
    work: impl Future<Output = Result<reply::Body, GroupError>> + Send + 'static,
) -> BoxFuture<'static, Result<reply::Body, GroupError>> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    task.map(|done| done.unwrap_or(Err(GroupError::Unknown)))
        .boxed()
}

fn refusal(error: GroupError) -> reply::Body {
    let refusal = match error {
        GroupError::Unavailable => PeerRefusal::Unavailable,
        GroupError::Overloaded => PeerRefusal::Overloaded,
        GroupError::Full => PeerRefusal::Full,
        GroupError::Unknown => PeerRefusal::Unknown,
    };
    reply::Body::Refusal(refusal.into())
}
