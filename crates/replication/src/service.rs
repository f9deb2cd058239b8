//! The answering end of a lane. It never waits for one Raft group before reading the next request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use millrace_record::NodeId;
use millrace_store::ReplicaId;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use crate::mending::lend_entries;
use crate::peers::{MAX_PENDING, Peers, VERSIONS};
use crate::wire::peer_service_server::PeerService;
use crate::wire::{self, Refusal, Reply, Request, reply, request};
use crate::{Answer, Command, GroupError, Replication};

/// How long a new stream may take to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Beats sent in the time after which a silent node is down.
const BEATS_PER_TIMEOUT: u32 = 5;

pub struct Service(pub Arc<Replication>);

#[tonic::async_trait]
impl PeerService for Service {
    type ExchangeStream = BoxStream<'static, Result<Reply, Status>>;

    async fn exchange(
        &self,
        call: tonic::Request<Streaming<Request>>,
    ) -> Result<tonic::Response<Self::ExchangeStream>, Status> {
        let (replication, mut requests) = (self.0.clone(), call.into_inner());
        let first = tokio::time::timeout(HELLO_TIMEOUT, requests.message())
            .await
            .unwrap_or(Ok(None))?;
        let Some(Request {
            body: Some(request::Body::Hello(hello)),
            ..
        }) = first
        else {
            return Err(Status::invalid_argument(
                "this is a Millrace node's peer address; clients use its --listen address",
            ));
        };
        let peers = replication.peers.clone();
        let joined = peers
            .joined
            .get()
            .ok_or_else(|| Status::unavailable("it is starting"))?;
        let link = peers.link(NodeId(hello.from_node));
        if let Some(objection) = peers.objection(joined.cluster, link.as_deref(), &hello) {
            let is_missed =
                hello.cluster != joined.cluster.as_bytes()[..] && hello.to_node == peers.node.0;
            peers
                .is_missed_elsewhere
                .fetch_or(is_missed && peers.links.borrow().is_empty(), Relaxed);
            return Err(Status::failed_precondition(objection));
        }
        let link = link.ok_or_else(|| Status::unavailable("it has not heard of this node"))?;
        link.heard_from.notify_waiters();

        let (from, stopped) = (link.peer.node, link.dropped.clone().cancelled_owned());
        let replies = requests.map_ok(move |request| {
            let id = request.id;
            handle(&replication, from, request).map(move |result| {
                Ok(Reply {
                    id,
                    body: Some(result.unwrap_or_else(refusal)),
                })
            })
        });
        let beats = if hello.beats {
            beats(peers).left_stream()
        } else {
            stream::empty().right_stream()
        };
        let welcome = stream::once(ready(Ok(Reply {
            id: 0,
            body: Some(reply::Body::Welcome(VERSIONS)),
        })));
        let all = welcome.chain(stream::select(
            beats,
            replies.try_buffer_unordered(MAX_PENDING),
        ));
        Ok(tonic::Response::new(all.take_until(stopped).boxed()))
    }
}

/// A beat at once, then one at each change of this node's claims and at each interval.
fn beats(peers: Arc<Peers>) -> impl Stream<Item = Result<Reply, Status>> {
    let news = peers.leaders.listen();
    news.arrived.notify_one();
    stream::unfold((peers, news), |(peers, news)| async {
        drop(
            tokio::time::timeout(
                peers.settings.node_timeout / BEATS_PER_TIMEOUT,
                news.arrived.notified(),
            )
            .await,
        );
        let beat = peers.is_up(peers.node).then(|| Reply {
            id: 0,
            body: Some(reply::Body::Beat(wire::Beat {
                full: peers.is_full(peers.node),
                retiring: peers.is_retiring(peers.node),
                damaged: peers.is_damaged(peers.node),
                ..peers.leaders.tell(&news)
            })),
        });
        Some((
            beat.ok_or_else(|| Status::unavailable("its disk is stuck")),
            (peers, news),
        ))
    })
}

/// Appends and proposals are queued before this returns, which keeps their order.
fn handle(
    replication: &Arc<Replication>,
    from: NodeId,
    request: Request,
) -> BoxFuture<'static, Result<reply::Body, GroupError>> {
    let id = ReplicaId(request.replica);
    let (replica, body) = match (replication.replica(id), request.body) {
        (_, Some(request::Body::Recall(first))) => {
            return apart(lend_entries(replication.peers.store.clone(), id, first));
        }
        (Some(replica), Some(body)) => (replica, body),
        (None, Some(body)) if let Some(patient) = replication.patient(id) => {
            return apart(async move { patient.lend(body).await });
        }
        _ => return ready(Err(GroupError::Unavailable)).boxed(),
    };
    let answer = |Answer { index, body }| reply::Body::Answer(wire::Answer { index, body });
    match body {
        request::Body::Append(append) => replica.append(append),
        request::Body::Proposal(wire::Proposal { command, payload }) => replica
            .propose(Command {
                head: command,
                payload,
            })
            .map_ok(answer)
            .boxed(),
        request::Body::PreVote(candidacy) => {
            async move { replica.pre_vote(from, candidacy).await }.boxed()
        }
        request::Body::Vote(candidacy) => async move { replica.vote(candidacy).await }.boxed(),
        request::Body::HandOver(hand_over) => {
            async move { replica.take_over(hand_over).await }.boxed()
        }
        request::Body::Snapshot(snapshot) => {
            apart(async move { replica.install(from, snapshot).await })
        }
        request::Body::Query(query) => apart(async move {
            let answered = replica.query(query.question, query.confirmed).await;
            answered.map(answer)
        }),
        request::Body::AwaitIndex(index) => {
            async move { replica.await_index(index).await.map(answer) }.boxed()
        }
        request::Body::Inquire(_) => ready(replica.standing().map(reply::Body::Standing)).boxed(),
        request::Body::Revival(revival) => replication
            .restart_alone(replica, revival)
            .map_ok(answer)
            .boxed(),
        request::Body::FetchSnapshot(_) => apart(async move { replica.lend_snapshot().await }),
        request::Body::Relapsed(_) => {
            let store = replica.peers.store.clone();
            tokio::task::spawn_blocking(move || store.disown());
            ready(Ok(answer(Answer::default()))).boxed()
        }
        request::Body::Hello(_) | request::Body::Recall(_) => {
            ready(Err(GroupError::Unavailable)).boxed()
        }
    }
}

/// Runs work that takes turns with others in a task of its own, because a lane whose peer reads nothing is not polled.
fn apart(
    work: impl Future<Output = Result<reply::Body, GroupError>> + Send + 'static,
) -> BoxFuture<'static, Result<reply::Body, GroupError>> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    task.map(|done| done.unwrap_or(Err(GroupError::Unknown)))
        .boxed()
}

fn refusal(error: GroupError) -> reply::Body {
    let refusal = match error {
        GroupError::Unavailable => Refusal::Unavailable,
        GroupError::Overloaded => Refusal::Overloaded,
        GroupError::Full => Refusal::Full,
        GroupError::Unknown => Refusal::Unknown,
    };
    reply::Body::Refusal(refusal.into())
}
