//! One node's membership of its cluster, and its way to the metadata.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millrace_record::NodeId;
use millrace_replication::{GroupError, GroupPlan, Leader, Replication, StateMachine};
use millrace_store::{ReplicaId, Store};
use prost::Message;
use tokio::sync::{Mutex, SetOnce};

use crate::addresses::Addresses;
use crate::contact::{self, Contact};
use crate::machine::{GROUP, Metadata};
use crate::presence::Presence;
use crate::recent::Recent;
use crate::refill::why_stranded;
use crate::split::Split;
use crate::topic::{check_name, nearest};
use crate::wire::{self, Admission, IntroduceRequest, Outcome, Roster, command};
use crate::{ClusterError, JoinError, Topic, lone_salvage, member_key};

/// How long a request waits for an election, and for a node that has just started to find its peers.
const LEADER_WAIT: Duration = Duration::from_secs(3);
/// The pause before a leader that has refused a request is looked for again.
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// What a Raft group replicates, besides the metadata.
#[derive(Clone, Copy, Debug)]
pub enum Replicated {
    /// A partition of a topic.
    Partition,
    /// A shard of the coordinator.
    Shard,
}

/// Makes the state machine of a replica on this node.
pub type OpenReplica = Box<
    dyn Fn(Replicated, ReplicaId) -> BoxFuture<'static, io::Result<Arc<dyn StateMachine>>>
        + Send
        + Sync,
>;

/// What a node is told about its cluster.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// The peer address of each founding node, this one included. With `join`, this one's alone.
    pub peers: BTreeMap<NodeId, String>,
    /// The peer address of a member, if this node is to join a running cluster.
    pub join: Option<String>,
    /// Where other nodes reach this one.
    pub peer_address: String,
    /// Empty if it names none.
    pub rack: String,
    /// Where gRPC clients reach this node.
    pub address: String,
    /// Where Kafka clients do, by the name of their listener.
    pub kafka_addresses: BTreeMap<String, String>,
    /// The most partitions in one topic.
    pub max_topic_partitions: u32,
    /// The most partitions in all topics together.
    pub max_cluster_partitions: u32,
    /// The most Raft groups that are moved at once.
    pub max_moves: usize,
    /// How long every node must have been up before leaders are spread unasked.
    pub return_after: Duration,
    /// How long this node goes on serving records while it reaches no majority.
    pub max_stale_reads: Duration,
    /// Whether an error about a missing name may suggest a like one, which its caller may have no right to know.
    pub suggests_names: bool,
}

/// One node's view of its cluster.
pub struct Cluster {
    pub(crate) store: Arc<Store>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) settings: ClusterSettings,
    pub(crate) started: Instant,
    /// Its folder holds what an earlier incarnation had.
    pub(crate) was_member: bool,
    pub(crate) admission: OnceLock<Admission>,
    /// Those of the metadata, as the folder had them when it was opened.
    pub(crate) stored_counters: Option<wire::Counters>,
    pub(crate) roster: parking_lot::Mutex<Roster>,
    pub(crate) addresses: parking_lot::Mutex<Addresses>,
    /// A call from a cluster that expects this node here with another folder.
    pub(crate) summons: Recent<IntroduceRequest>,
    pub(crate) split: Split,
    pub(crate) metadata: SetOnce<Arc<Metadata>>,
    /// Held from choosing nodes until the choice is applied, so that the next choice counts it.
    pub(crate) placing: Mutex<()>,
    pub(crate) presence: parking_lot::Mutex<Presence>,
    pub(crate) was_ready: AtomicBool,
    /// When a failed handshake was last logged.
    pub(crate) warned_at: parking_lot::Mutex<Option<Instant>>,
    pub(crate) producer_ids: Mutex<(Range<i64>, Instant)>,
}

impl Cluster {
    /// Loads what the folder knows of its cluster. Serve [`peer_routes`](Self::peer_routes), and [`run`](Self::run) it.
    pub async fn open(
        store: Arc<Store>,
        replication: Arc<Replication>,
        settings: ClusterSettings,
    ) -> Result<Arc<Self>, JoinError> {
        let presence = contact::recall(&store, &replication).await?;
        replication.recall().await?;
        let was_member = !store.set_aside()?.is_empty();
        replication.expect_salvage(was_member);
        let cluster = Self {
            was_member,
            stored_counters: member_key::recall(&store).await?,
            split: Split::load(&store).await?,
            addresses: Addresses::new(settings.peers.clone()).into(),
            summons: Recent::default(),
            store,
            replication,
            settings,
            started: Instant::now(),
            admission: OnceLock::new(),
            roster: Default::default(),
            metadata: SetOnce::new(),
            placing: Mutex::default(),
            presence: presence.into(),
            was_ready: false.into(),
            warned_at: Default::default(),
            producer_ids: Mutex::new((0..0, Instant::now())),
        };
        cluster.recall_founding().await?;
        Ok(Arc::new(cluster))
    }

    /// Founds or joins the cluster, and keeps this node's replicas as the metadata says. Resolves once it has been removed.
    pub async fn run(&self, open_replica: OpenReplica) -> Result<(), JoinError> {
        if self.admission.get().is_none()
            && let Some(admission) = lone_salvage::admit(self).await?
        {
            self.keep_admission(admission).await?;
        }
        let ((founding, admission), node) = (self.found().await?, self.replication.node());
        self.adopt(admission.roster.clone().unwrap_or_default());
        self.replication.await_witnesses().await;
        let (metadata, own) = (
            Arc::new(Metadata::new(founding)),
            ReplicaId(admission.replica),
        );
        let opened = self
            .replication
            .open(metadata.plan(), own, metadata.clone())
            .await;
        opened.map_err(|error| JoinError::Metadata(error.to_string()))?;
        drop(self.metadata.set(metadata.clone()));
        tracing::info!("node {node} is a member of cluster {}", founding.cluster);
        let checked = async {
            let own_address = self.check_own_address().map(Ok);
            tokio::try_join!(self.check_company(&founding.cluster), own_address)?;
            std::future::pending().await
        };
        let contact = self.contact();
        tokio::select! {
            removed = self.follow_roster(&metadata) => {
                if matches!(removed, Err(JoinError::Replaced(_))) {
                    self.offer_last_copies().await;
                }
                removed
            }
            failure = checked => failure,
            failure = self.reconcile(&metadata, open_replica) => match failure? {},
            never = contact.keep(&metadata) => match never {},
            never = member_key::log_renewals(&metadata) => match never {},
            never = self.steer(&metadata) => match never {},
            never = self.plan_moves(&metadata) => match never {},
        }
    }

    /// How this node's contact with the others stands.
    pub fn contact(&self) -> Contact<'_> {
        Contact(self)
    }

    /// The way to every Raft group.
    pub fn replication(&self) -> &Arc<Replication> {
        &self.replication
    }

    /// Resolves once the node is a member of a cluster.
    pub async fn joined(&self) {
        self.metadata.wait().await;
    }

    /// A Raft group's leader. A caller who has been waiting `since` then is given a few seconds in all for an election,
    /// unless none can succeed. The error says why there is no leader.
    pub async fn leader(&self, plan: &GroupPlan, since: Instant) -> Result<Leader, String> {
        if let Some(leader) = self.replication.leader(plan.id) {
            return Ok(leader);
        }
        let since = match self.missing_majority(plan) {
            Some(_) => {
                let awake_for = self.presence.lock().awake_for(boot_time::Instant::now());
                Instant::now() - awake_for.min(LEADER_WAIT)
            }
            None => since,
        };
        let led = self
            .replication
            .await_leader(plan.id, since + LEADER_WAIT, |_| true);
        led.await.ok_or_else(|| self.why_unled(plan))
    }

    /// The same, for a caller whom a leader has just turned away.
    pub async fn leader_again(&self, plan: &GroupPlan, since: Instant) -> Result<Leader, String> {
        if since.elapsed() > LEADER_WAIT {
            return Err(self.why_unled(plan));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        self.leader(plan, since).await
    }

    /// Why a Raft group's leader cannot be reached, and what to do.
    pub fn why_unled(&self, plan: &GroupPlan) -> String {
        let node = self.replication.node();
        let failure = self.replication.failure(plan.id);
        let failure = failure.map(|why| {
            format!("it has no leader, and its replica on node {node} has stopped: {why}")
        });
        let leader = self.replication.leader(plan.id);
        let refilling = leader.filter(|it| !it.is_prompt && !plan.lost().is_empty());
        let refilling = refilling.map(|_| {
            "a lost replica is being refilled, and writes wait for that; see `millrace cluster status`".into()
        });
        self.missing_majority(plan)
            .or(failure)
            .or(refilling)
            .or_else(|| Some(format!("it has no leader, because {}", why_stranded(plan)?)))
            .unwrap_or_else(|| "it has no leader at the moment; try again".into())
    }

    /// Says so, if most of a Raft group's voters are down.
    pub(crate) fn missing_majority(&self, plan: &GroupPlan) -> Option<String> {
        let voters = plan.members[..plan.voters].iter().map(|member| member.node);
        let mut down: Vec<_> = voters
            .filter(|&node| !self.replication.is_up(node))
            .collect();
        down.sort_unstable();
        (down.len() * 2 >= plan.voters).then(|| {
            let down: Vec<_> = down.iter().map(|node| format!("node {node}")).collect();
            format!(
                "no majority of its replicas is up, with {} down; see `millrace cluster status`",
                down.join(" and ")
            )
        })
    }

    pub(crate) async fn metadata(&self) -> Result<&Metadata, ClusterError> {
        if let Some(metadata) = self.metadata.get() {
            return Ok(metadata);
        }
        let founded = tokio::time::timeout(LEADER_WAIT, self.metadata.wait()).await;
        let unfounded = self.why_unjoined();
        Ok(founded.map_err(|_| ClusterError::Unavailable(unfounded.into()))?)
    }

    pub(crate) fn why_unjoined(&self) -> &'static str {
        match self.settings.join {
            Some(_) => "this node has not joined the cluster yet; see its log",
            None => {
                "the cluster is not founded yet, or this node has yet to join it; to found it, start every node in --peers with the same line, and if it exists already, start this node with --join"
            }
        }
    }

    /// Makes a call that fails without effect if the metadata's leader has just changed, until it gets through.
    async fn with_leader<T, F>(&self, call: impl Fn() -> F) -> Result<T, ClusterError>
    where
        F: Future<Output = Result<T, GroupError>>,
    {
        let unavailable = |why| {
            ClusterError::Unavailable(format!("the cluster's metadata is unavailable: {why}"))
        };
        let (plan, since) = (&self.metadata().await?.plan(), Instant::now());
        self.leader(plan, since).await.map_err(unavailable)?;
        loop {
            match call().await {
                Ok(answer) => return Ok(answer),
                Err(GroupError::Unknown) => return Err(ClusterError::Unknown),
                Err(GroupError::Overloaded | GroupError::Full) => {
                    return Err(unavailable(
                        "its leader has too much waiting; try again".into(),
                    ));
                }
                Err(GroupError::Unavailable) => {}
            }
            self.leader_again(plan, since).await.map_err(unavailable)?;
        }
    }

    /// The metadata, with every change that was acknowledged before this call.
    pub(crate) async fn current(&self) -> Result<&Metadata, ClusterError> {
        let asked = boot_time::Instant::now();
        self.with_leader(|| self.replication.catch_up(GROUP))
            .await?;
        self.presence.lock().confirm(asked);
        self.metadata().await
    }

    /// The same, or while the metadata has no leader, this node's copy.
    pub(crate) async fn latest(&self) -> Result<&Metadata, ClusterError> {
        self.current()
            .await
            .or_else(|error| self.metadata.get().map(|metadata| &**metadata).ok_or(error))
    }

    /// Commits a command, and returns its outcome and its index.
    pub(crate) async fn propose(
        &self,
        kind: command::Kind,
    ) -> Result<(Outcome, u64), ClusterError> {
        let side = self.contact().check_side_for_writes();
        side.map_err(ClusterError::Unavailable)?;
        let head = wire::Command { kind: Some(kind) }.encode_to_vec().into();
        let command = millrace_replication::Command {
            head,
            ..Default::default()
        };
        let answer = self
            .with_leader(|| self.replication.propose(GROUP, command.clone()))
            .await?;
        Ok((
            Outcome::decode(answer.body).map_err(|_| ClusterError::Unknown)?,
            answer.index,
        ))
    }

    /// A topic from this node's copy of the metadata, if it passes `fresh`. Otherwise the copy is brought up to date first.
    pub async fn topic(
        &self,
        name: &str,
        fresh: impl Fn(&Topic) -> bool,
    ) -> Result<Arc<Topic>, ClusterError> {
        let known = || {
            self.metadata
                .get()?
                .state
                .read()
                .topics
                .get(name)
                .filter(|topic| fresh(topic))
                .cloned()
        };
        if let Some(topic) =
            known().filter(|_| self.presence.lock().is_trusted(boot_time::Instant::now()))
        {
            return Ok(topic);
        }
        self.current_topic(name)
            .await
            .or_else(|error| known().ok_or(error))
    }

    /// A topic with its latest changes, or while the metadata has no leader, as this node last heard of it.
    pub async fn latest_topic(&self, name: &str) -> Result<Arc<Topic>, ClusterError> {
        self.current_topic(name).await.or_else(|error| {
            let known = self
                .metadata
                .get()
                .and_then(|metadata| metadata.state.read().topics.get(name).cloned());
            known.ok_or(error)
        })
    }

    /// The one of `others` that a missing name may have been meant for.
    pub fn suggest<'a>(
        &self,
        name: &str,
        others: impl Iterator<Item = &'a str>,
    ) -> Option<&'a str> {
        self.settings
            .suggests_names
            .then(|| nearest(name, others))?
    }

    /// A topic with every change that was acknowledged before this call.
    pub async fn current_topic(&self, name: &str) -> Result<Arc<Topic>, ClusterError> {
        check_name(name)?;
        let state = self.current().await?.state.read();
        state
            .topics
            .get(name)
            .cloned()
            .ok_or_else(|| ClusterError::TopicNotFound {
                name: name.into(),
                advice: self
                    .suggest(name, state.topics.keys().map(String::as_str))
                    .map_or_else(
                        || format!("create it with `millrace topic create {name}`"),
                        |other| format!("did you mean {other:?}?"),
                    ),
            })
    }
}
