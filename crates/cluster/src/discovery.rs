//! Keeps this node talking to the cluster's present nodes, and notices when it is no longer one of them.
//!
//! The metadata lists the nodes. But a node that was away may know none of those that could bring its copy up to date,
//! so while any peer is down it also swaps lists with the others, and each takes the later. The same calls find a node
//! that has moved, and tell a node with an empty folder that its cluster is looking for it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use millrace_pacing::next_tick;
use millrace_record::NodeId;
use millrace_replication::{Peer, Replication, Severity};
use parking_lot::Mutex;

use crate::Freshness::Current;
use crate::Logins;
use crate::addresses::Addresses;
use crate::dialer::Dialer;
use crate::recent::Recent;
use crate::split::Rosters;
use crate::state::{GROUP, JUMP};
use crate::wire::{Contact, IntroduceRequest, Introduction, Roster};
use crate::{Catalog, JoinError, MetadataClient};

/// The name of the problem that two clusters at odds raise.
const RIVALRY: &str = "rivalry";
const TICK: Duration = Duration::from_millis(100);
/// How often the nodes of a small cluster call each other while one is down.
pub const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// In a larger cluster the interval is this much for each node.
const ASK_INTERVAL_PER_NODE: Duration = Duration::from_millis(50);

impl Roster {
    pub fn lists(&self, incarnation: &str) -> bool {
        self.nodes.values().any(|it| it.incarnation == incarnation)
    }

    /// How often nodes have been given up.
    pub fn recoveries(&self) -> u64 {
        self.version / u64::from(JUMP)
    }
}

/// The roster of nodes that this node goes by, and where each may be.
pub struct Discovery {
    pub metadata: Arc<MetadataClient>,
    pub replication: Arc<Replication>,
    pub dialer: Dialer,
    pub roster: Mutex<Roster>,
    pub addresses: Mutex<Addresses>,
    /// A call from a cluster that expects this node here with another folder.
    pub summons: Recent<IntroduceRequest>,
}

impl Discovery {
    /// Takes `roster` unless the one in use is later, and returns the one in use.
    pub fn adopt(&self, mut roster: Roster) -> Roster {
        let mut known = self.roster.lock();
        if roster.version > known.version || known.nodes.is_empty() {
            for (id, node) in &mut roster.nodes {
                if let Some(earlier) = known.nodes.get(id).filter(|_| node.peer_address.is_empty())
                {
                    node.peer_address.clone_from(&earlier.peer_address);
                }
            }
            *known = roster;
            self.addresses.lock().keep_only(&known);
            self.link_to(&known);
        }
        known.clone()
    }

    fn link_to(&self, roster: &Roster) {
        let own = self.replication.node().0;
        let others = roster.nodes.iter().filter(|(id, _)| **id != own);
        let others = others.filter_map(|(&id, contact)| {
            Some(Peer {
                node: NodeId(id),
                incarnation: contact.incarnation.parse().ok()?,
                address: self.addresses_of(id, contact).into_iter().next()?,
            })
        });
        let cluster = self.metadata.cluster_id().parse().unwrap_or_default();
        self.replication.join(cluster, others.collect());
    }

    /// Every peer address at which a node may be. The first is the one in use.
    pub fn addresses_of(&self, node: u32, contact: &Contact) -> Vec<String> {
        let addresses = |founding| self.addresses.lock().of(node, contact, founding);
        self.metadata
            .node
            .founding()
            .map_or_else(Vec::new, addresses)
    }

    /// Takes in what a member of any cluster says when it calls.
    pub fn hear_call(&self, call: IntroduceRequest) {
        let (Some(founding), Some(roster)) = (&call.founding, &call.roster) else {
            return;
        };
        let own = self.metadata.node.own_contact().incarnation;
        if self.metadata.node.founding() != Some(founding) {
            // The caller means a folder that this node had before. A caller that lists this folder is only a step
            // ahead.
            if call.callee == Some(self.replication.node().0) && !roster.lists(&own) {
                self.summons.set(call);
            }
        } else if call.refuses_callee {
            let mut theirs = roster.nodes.clone();
            let ours = self.roster.lock().clone();
            theirs.retain(|_, contact| !ours.lists(&contact.incarnation));
            if !theirs.is_empty() {
                self.metadata.split.note_other_side(&theirs);
                if call.has_majority && ours.recoveries() > roster.recoveries() {
                    self.metadata.split.note_outvoted();
                }
            }
        } else if roster.lists(&own) {
            let ours = self.adopt(roster.clone());
            if let Some(caller) = call.caller.filter(|it| ours.lists(&it.incarnation)) {
                self.addresses.lock().note_announced(caller);
            }
        }
    }

    /// Has every node's status say so while two clusters lay claim to this node, or to its cluster's id.
    fn report_rivalry(&self) {
        let missed = || {
            let cause = JoinError::MissedElsewhere(self.replication.node());
            format!("may be in the wrong cluster: {cause}")
        };
        let split = self.metadata.split.problem();
        let health = self.replication.peers().health();
        match split.or_else(|| self.is_missed_elsewhere().then(missed)) {
            Some(problem) => health.raise(RIVALRY, Severity::Loss, problem),
            None => health.clear(RIVALRY),
        }
    }

    /// Whether another cluster expects this node here. One stray node of an old cluster does not count against a whole
    /// one.
    fn is_missed_elsewhere(&self) -> bool {
        self.summons.get().is_some_and(|call| {
            call.founding.as_ref() != self.metadata.node.founding()
                && (call.has_majority || self.roster.lock().nodes.len() == 1)
        })
    }

    /// Resolves once this node has been removed from the cluster.
    pub async fn follow_roster(&self, catalog: &Catalog) -> Result<(), JoinError> {
        let node = self.replication.node();
        let incarnation = self.metadata.node.own_contact().incarnation;
        let founding = self.metadata.node.founding();
        let is_founder =
            founding.is_some_and(|it| it.incarnations.get(&node.0) == Some(&incarnation));
        let mut version = None;
        let following = async {
            loop {
                if version.replace(catalog.version()) != version {
                    let roster = catalog.state.read().roster();
                    self.adopt(roster);
                }
                if is_founder
                    && self.is_missed_elsewhere()
                    && catalog.state.read().topics.is_empty()
                {
                    return Err(JoinError::MissedElsewhere(node));
                }
                self.report_rivalry();
                let listed = self.roster.lock().nodes.get(&node.0).cloned();
                match listed {
                    None => return Ok(()),
                    Some(listed) if listed.incarnation == incarnation => next_tick(TICK).await,
                    Some(_) => return Err(JoinError::Replaced(node)),
                }
            }
        };
        tokio::select! {
            ended = following => ended,
            failure = self.keep_asking(catalog) => match failure? {},
        }
    }

    async fn keep_asking(&self, catalog: &Catalog) -> Result<Infallible, JoinError> {
        // This pass comes first, so that nodes which were given up while they were down hear so before they serve.
        self.ask_for_rosters(catalog).await?;
        let serving = async {
            while self.metadata.catalog(Current).await.is_err() {
                next_tick(TICK).await;
            }
            self.metadata.split.note_service();
            std::future::pending().await
        };
        let asking = async {
            loop {
                let roster = self.roster.lock().clone();
                let interval = ASK_INTERVAL.max(ASK_INTERVAL_PER_NODE * roster.nodes.len() as u32);
                let next = Instant::now() + interval;
                let mut nodes = roster.nodes.keys();
                // A node that has moved reaches all the others. If they need it for a majority, it cannot register.
                if nodes.any(|&id| !self.replication.peers().is_reached_directly(NodeId(id)))
                    || self.replication.leader(GROUP).is_none()
                {
                    self.ask_for_rosters(catalog).await?;
                }
                tokio::time::sleep_until(next.into()).await;
            }
        };
        tokio::select! {
            never = serving => never,
            failure = asking => failure,
        }
    }

    async fn ask_for_rosters(&self, catalog: &Catalog) -> Result<(), JoinError> {
        let roster = self.roster.lock().clone();
        let request = IntroduceRequest {
            founding: self.metadata.node.founding().cloned(),
            roster: Some(roster.clone()),
            caller: Some(self.metadata.node.own_contact()),
            callee: None,
            has_majority: self.replication.leader(GROUP).is_some(),
            refuses_callee: false,
        };
        let own = self.replication.node().0;
        let others = roster.nodes.iter().filter(|(id, _)| **id != own);
        let members = others.map(|(&id, contact)| self.look_for(id, contact, &request));
        let given = self.metadata.node.settings.join.iter();
        let given = given.map(|address| self.dialer.ask(address, request.clone()));
        let (members, given) = tokio::join!(join_all(members), join_all(given));
        let answers = members.into_iter().flatten();
        let mut answers = Vec::from_iter(answers.chain(given.into_iter().flatten()));
        answers.retain(|answer| answer.founding == request.founding);
        for theirs in answers.iter().filter_map(|it| it.roster.as_ref()) {
            self.weigh(theirs, &answers, catalog).await?;
        }
        Ok(())
    }

    /// Calls a node. A node that is down or relayed is called wherever it may be, and is linked to where it answers.
    async fn look_for(
        &self,
        node: u32,
        contact: &Contact,
        request: &IntroduceRequest,
    ) -> Vec<Introduction> {
        let mut addresses = self.addresses_of(node, contact);
        if self.replication.peers().is_reached_directly(NodeId(node)) {
            addresses.truncate(1);
        }
        let request = IntroduceRequest {
            callee: Some(node),
            refuses_callee: self.metadata.split.is_on_other_side(node),
            ..request.clone()
        };
        let dialer = &self.dialer;
        let answers = join_all(addresses.iter().map(|it| dialer.ask(it, request.clone()))).await;
        let is_the_node = |answer: &Option<Introduction>| {
            answer.as_ref().map(|it| &it.incarnation) == Some(&contact.incarnation)
        };
        if let Some(other @ 1..) = answers.iter().position(is_the_node) {
            let peer_address = addresses.swap_remove(other);
            tracing::info!("node {node} has moved to {peer_address}");
            self.addresses.lock().note_found(Contact {
                peer_address,
                ..contact.clone()
            });
            self.link_to(&self.roster.lock());
        }
        answers.into_iter().flatten().collect()
    }

    /// Adopts another node's roster, unless that would stop a majority.
    async fn weigh(
        &self,
        theirs: &Roster,
        answers: &[Introduction],
        catalog: &Catalog,
    ) -> Result<(), JoinError> {
        let ours = self.roster.lock().clone();
        if theirs.version > ours.version
            && !theirs.lists(&self.metadata.node.own_contact().incarnation)
        {
            let mut left_out = answers.iter().filter(|it| !theirs.lists(&it.incarnation));
            let fellow_has_served = left_out.any(|it| it.has_served);
            let split = &self.metadata.split;
            let store = &self.metadata.node.store;
            let rosters = Rosters {
                ours: &ours,
                theirs,
            };
            let refusing = split.refuses(
                rosters,
                fellow_has_served,
                catalog,
                &self.replication,
                store,
            );
            if refusing.await? {
                split.note_other_side(&theirs.nodes);
                return Ok(());
            }
            if theirs.recoveries() > ours.recoveries() {
                tracing::warn!(
                    "`cluster recover` has been run without this node; keep its data folder, which may hold records that the cluster lacks"
                );
            }
        }
        self.adopt(theirs.clone());
        Ok(())
    }

    pub fn introduction(&self) -> Introduction {
        let own = &self.metadata.node;
        let identity = own.store.identity();
        let roster = self.roster.lock().clone();
        let nodes = roster.nodes.keys().copied();
        let up = nodes.filter(|&it| self.replication.is_up(NodeId(it)));
        let peers = own.settings.peers.iter();
        Introduction {
            node: identity.node.0,
            incarnation: identity.incarnation.to_string(),
            peers: peers.map(|(id, address)| (id.0, address.clone())).collect(),
            uptime_ms: own.started.elapsed().as_millis() as u64,
            founding: own.founding().cloned(),
            has_set_aside: own.was_member,
            has_logins: own.settings.logins == Logins::On,
            up: up.collect(),
            roster: Some(roster),
            was_member: own.was_member || self.summons.get().is_some(),
            has_served: self.metadata.split.has_served(),
        }
    }
}
