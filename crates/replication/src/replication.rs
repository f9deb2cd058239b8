//! Every Raft group as one node sees it, whether or not the node holds a replica.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, join_all};
use millrace_pacing::next_tick;
use millrace_record::NodeId;
use millrace_security::Gate;
use millrace_store::Store;
use uuid::Uuid;

use crate::outcome::READ_TIMEOUT;
use crate::peers::{self, ChannelKind, Joined, Link, Peers};
use crate::wire::{self, request};
use crate::{
    AgreedClock, Answer, Command, GroupError, GroupId, GroupPlan, HealthReport, Leader, Member,
    Peer, Replicas, ReplicationSettings,
};

/// A stopping node waits this long for the next of its Raft groups to be taken over. The others may be stopping too.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);

/// With so many replicas that electing them all takes this long, clients are sent to the likely leaders meanwhile.
const NOTICEABLE: Duration = Duration::from_millis(500);

/// How often a node looks for replicas that have stopped or lost something.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// A node's replicas, its peers, and the way to every Raft group's leader.
pub struct Replication {
    pub(crate) peers: Arc<Peers>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) reviving: tokio::sync::Mutex<()>,
}

impl Replication {
    /// Does nothing, and turns peers away, until it is told to [`join`](Self::join).
    pub fn new(
        store: Arc<Store>,
        settings: ReplicationSettings,
        gate: Gate,
    ) -> io::Result<Arc<Self>> {
        let peers = Arc::new(Peers::new(store, settings, gate)?);
        Ok(Arc::new(Self {
            replicas: Replicas::new(peers.clone()),
            peers,
            reviving: Default::default(),
        }))
    }

    /// Talks to these other nodes of `cluster` from now on, and to no others.
    pub fn join(&self, cluster: Uuid, others: Vec<Peer>) {
        let stopped = &self.replicas.stopped;
        let tasks = &self.replicas.tasks;
        let mut is_first = false;
        self.peers.links.send_modify(|links| {
            for (_, link) in links.extract_if(.., |_, link| !others.contains(&link.peer)) {
                link.dropped.cancel();
            }
            for peer in others {
                links.entry(peer.node).or_insert_with(|| {
                    let link = Arc::new(Link::new(peer, stopped.child_token()));
                    let maintained = link.clone();
                    let peers = self.peers.clone();
                    let maintaining = async move { maintained.maintain(&peers, cluster).await };
                    tasks.spawn_on(maintaining, &self.peers.runtimes.heartbeats);
                    link
                });
            }
            self.peers.clock.set_nodes(links.len() + 1);
            let since = Instant::now();
            is_first = self.peers.joined.set(Joined { cluster, since }).is_ok();
        });
        if is_first {
            let watching = watch_node(self.peers.clone(), self.replicas.clone());
            tasks.spawn(stopped.clone().run_until_cancelled_owned(watching));
        }
    }

    /// The nodes, and what each has said of itself.
    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// The replicas on this node.
    pub fn replicas(&self) -> &Arc<Replicas> {
        &self.replicas
    }

    /// What this node and each peer that is up say of their health.
    pub fn health_reports(&self) -> BTreeMap<NodeId, Arc<HealthReport>> {
        self.replicas.report_problems();
        let links = self.peers.links.borrow().clone();
        let up = links.into_iter().filter(|(node, _)| self.is_up(*node));
        up.map(|(node, link)| (node, link.health.lock().clone()))
            .chain([(self.node(), self.peers.health.report())])
            .collect()
    }

    /// Hands over the Raft groups that this node leads, where another can take them, and seeks to lead no more.
    pub async fn retire(&self) {
        let can_hand_over = |it: Leader| it.member.node == self.peers.node && it.in_sync.len() > 1;
        let mut led = self.replicas.groups();
        led.retain(|&group| self.leader(group).is_some_and(can_hand_over));
        self.peers.retiring.cancel();
        self.peers.leaders.ring_all();
        self.peers.leaders.hurry_heartbeats();
        let is_another = |leader: &Leader| leader.member.node != self.peers.node;
        let mut deadline = Instant::now() + HAND_OVER_TIMEOUT;
        for group in led {
            let successor = self.await_leader(group, deadline, is_another).await;
            if successor.is_some() {
                deadline = Instant::now() + HAND_OVER_TIMEOUT;
            }
        }
    }

    /// Stops every replica and connection.
    pub async fn stop(&self) {
        self.replicas.stopped.cancel();
        self.replicas.close_all().await;
        self.replicas.tasks.close();
        self.replicas.tasks.wait().await;
    }

    /// This node's id.
    pub fn node(&self) -> NodeId {
        self.peers.node
    }

    /// The time that a majority of the nodes agree on.
    pub fn clock(&self) -> &Arc<AgreedClock> {
        &self.peers.clock
    }

    /// Whether a node is connected and its journal is not stuck.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.peers.is_up(node)
    }

    /// Whether a node's disk has no free space for records.
    pub fn is_full(&self, node: NodeId) -> bool {
        self.peers.is_full(node)
    }

    /// Whether a node is up and has free space, so that it can take a new replica.
    pub fn is_fit(&self, node: NodeId) -> bool {
        self.is_up(node) && !self.is_full(node)
    }

    /// Whether most of a Raft group's voters are up.
    pub fn has_majority(&self, plan: &GroupPlan) -> bool {
        let voters = plan.members[..plan.voters].iter();
        voters.filter(|it| self.is_up(it.node)).count() * 2 > plan.voters
    }

    /// The live replica that takes a Raft group's writes, as far as this node has heard.
    pub fn leader(&self, group: GroupId) -> Option<Leader> {
        let claim = self.peers.leaders.claim(group);
        claim.filter(|claim| !claim.in_sync.is_empty())
    }

    /// Rises after every change of any Raft group's [`leader`](Self::leader).
    pub fn leaders_version(&self) -> u64 {
        *self.peers.leaders.changed.borrow()
    }

    /// Waits until a Raft group has a leader that passes `test`, or until `deadline`.
    pub async fn await_leader(
        &self,
        group: GroupId,
        deadline: Instant,
        test: impl Fn(&Leader) -> bool,
    ) -> Option<Leader> {
        let mut changes = self.peers.leaders.changed.subscribe();
        loop {
            if let Some(leader) = self.leader(group).filter(&test) {
                return Some(leader);
            }
            self.hurry_election(group);
            let changed = tokio::time::timeout_at(deadline.into(), changes.changed());
            changed.await.ok()?.ok()?;
        }
    }

    /// Puts a Raft group's election, if it needs one, before those that nobody waits for.
    pub fn hurry_election(&self, group: GroupId) {
        if self.leader(group).is_none() {
            self.replicas.local(group).inspect(|it| it.engine.hurry());
        }
    }

    /// The node to send a write to while a Raft group's election waits behind many others, because that hurries it.
    pub fn next_leader(&self, plan: &GroupPlan) -> Option<NodeId> {
        let has_many = self.peers.idle_patience() > NOTICEABLE;
        let mut voters = plan.members[..plan.voters].iter().map(|it| it.node);
        let first = voters.find(|&node| self.is_up(node));
        first.filter(|_| has_many && self.has_majority(plan) && plan.moving.is_none())
    }

    /// Sends a command to a Raft group's leader, and resolves once a majority has synced it and the leader applied it.
    ///
    /// Commands that are stored are stored in the order of these calls, as long as the leader stays the same.
    pub fn propose(
        &self,
        group: GroupId,
        command: Command,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        self.propose_within(group, command, None)
    }

    /// [`propose`](Self::propose), with a timeout in place of this node's own. A leader elsewhere keeps to its own too.
    pub fn propose_within(
        &self,
        group: GroupId,
        command: Command,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        let leader = self.leader(group).ok_or(GroupError::Unavailable);
        let sent = leader.and_then(|Leader { member, .. }| {
            if let Some(replica) = self.replicas.replica(member.replica) {
                return Ok(Either::Left(replica.propose(command, timeout)));
            }
            let proposal = request::Body::Proposal(wire::Proposal {
                command: command.head,
                payload: command.payload,
            });
            let reply = self.peers.send(member, ChannelKind::Calls, proposal)?;
            let timeout = timeout.unwrap_or(self.peers.settings.write_timeout);
            Ok(Either::Right(peers::answer(reply, timeout)))
        });
        async { sent?.await }
    }

    /// Whether `count` replicas sync a committed index in time. Gives up once fewer than `count` are in sync.
    pub async fn await_copies(
        &self,
        group: GroupId,
        index: u64,
        count: u32,
        timeout: Option<Duration>,
    ) -> bool {
        let wait = timeout.unwrap_or(self.peers.settings.write_timeout);
        let wanted = wire::AwaitCopies {
            index,
            count,
            wait_ms: wait.as_millis().try_into().unwrap_or(u32::MAX),
        };
        let copied = async {
            let member = self.leader(group).ok_or(GroupError::Unavailable)?.member;
            if let Some(replica) = self.replicas.replica(member.replica) {
                return replica.await_copies(wanted).await;
            }
            let request = request::Body::AwaitCopies(wanted);
            peers::answer(self.peers.send(member, ChannelKind::Calls, request)?, wait).await
        };
        self.while_in_sync(group, wanted, copied).await.is_ok()
    }

    /// Waits for the `wanted` copies only while enough replicas are in sync to make them.
    pub(crate) async fn while_in_sync(
        &self,
        group: GroupId,
        wanted: wire::AwaitCopies,
        copied: impl Future<Output = Result<Answer, GroupError>>,
    ) -> Result<Answer, GroupError> {
        let deadline = Instant::now() + Duration::from_millis(wanted.wait_ms.into());
        let has_too_few = |leader: &Leader| leader.in_sync.len() < wanted.count as usize;
        tokio::select! {
            biased;
            copied = copied => copied,
            _ = self.await_leader(group, deadline, has_too_few) => Err(GroupError::Unknown),
        }
    }

    /// Asks the leader's state machine. If `confirmed`, the read is linearizable: the answer reflects every command
    /// acknowledged before this call.
    pub async fn query_leader(
        &self,
        group: GroupId,
        question: Bytes,
        confirmed: bool,
    ) -> Result<Bytes, GroupError> {
        let leader = self.leader(group).ok_or(GroupError::Unavailable)?;
        let answer = self.ask(leader.member, Some(question), confirmed).await?;
        Ok(answer.body)
    }

    /// Whether a Raft group has a leader that a majority confirms now.
    pub async fn is_led(&self, group: GroupId) -> bool {
        match self.leader(group) {
            Some(leader) => self.ask(leader.member, None, true).await.is_ok(),
            None => false,
        }
    }

    /// Resolves once this node's replica has applied every command acknowledged before this call.
    pub async fn catch_up(&self, group: GroupId) -> Result<(), GroupError> {
        let leader = self.leader(group).ok_or(GroupError::Unavailable)?;
        let replica = self.replicas.local(group).ok_or(GroupError::Unavailable)?;
        let read_index = self.ask(leader.member, None, true).await?.index;
        replica.await_index(read_index).await.map(drop)
    }

    /// Gives each live replica of a Raft group a few seconds to apply `index`.
    pub async fn spread(&self, plan: &GroupPlan, index: u64) {
        let local = async { self.replicas.local(plan.id)?.await_index(index).await.ok() };
        let request = || request::Body::AwaitIndex(index);
        let send = |member| self.peers.send(member, ChannelKind::Calls, request());
        let replies = plan.holders().flat_map(send);
        let others = join_all(replies.map(|reply| peers::answer(reply, READ_TIMEOUT)));
        drop(tokio::join!(local, others));
    }

    async fn ask(
        &self,
        member: Member,
        question: Option<Bytes>,
        confirmed: bool,
    ) -> Result<Answer, GroupError> {
        match self.replicas.replica(member.replica) {
            Some(replica) => replica.query(question, confirmed).await,
            None => self.peers.query(member, question, confirmed).await,
        }
    }
}

/// Repairs the replicas that fail, reports their problems, tells the peers when the disk fills or empties, and tells the
/// drivers when a node changes.
async fn watch_node(peers: Arc<Peers>, replicas: Arc<Replicas>) {
    let reporting = async {
        loop {
            next_tick(SURVEY_INTERVAL).await;
            replicas.report_problems();
        }
    };
    let mut space = peers.store.disk().watch_space();
    let announcing = async {
        while space.changed().await.is_ok() {
            peers.leaders.hurry_heartbeats();
            peers.liveness.send_replace(());
        }
    };
    let mut liveness = peers.liveness.subscribe();
    liveness.mark_changed();
    let ringing = async {
        while liveness.changed().await.is_ok() {
            peers.leaders.ring_all();
        }
    };
    let repairing = replicas.clone().repair_failed();
    let pacing = peers.leaders.bells.ring_queued();
    tokio::join!(repairing, reporting, announcing, ringing, pacing);
}
