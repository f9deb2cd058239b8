//! Who leads each Raft group, as each live node claims.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use millrace_record::NodeId;
use millrace_store::ReplicaId;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};

use crate::bells::{Bell, Bells};
use crate::{GroupId, Member, wire};

/// A replica that says it leads its Raft group, and can reach a majority.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    /// The replica.
    pub member: Member,
    /// The term that the replica leads.
    pub term: u64,
    /// The nodes whose replicas keep up, its own included. Empty until it has committed an entry of its term.
    pub in_sync: Vec<NodeId>,
    /// A majority of the voters is in sync, so a write will not wait long.
    pub is_prompt: bool,
    /// A majority of the voters is up and has free space for records.
    pub has_space: bool,
}

#[derive(Default)]
struct Group {
    /// At most one for each node.
    claims: Vec<Leader>,
    /// Wakes this node's replica.
    driver: Option<Arc<Bell>>,
}

impl Group {
    fn claim_of(&self, node: NodeId) -> Option<&Leader> {
        self.claims.iter().find(|claim| claim.member.node == node)
    }
}

/// This node's claims that one peer has not been told of.
#[derive(Default)]
pub struct News {
    groups: Mutex<HashSet<GroupId>>,
    pub arrived: Notify,
}

pub struct Leaders {
    node: NodeId,
    groups: RwLock<HashMap<GroupId, Group>>,
    listeners: Mutex<Vec<Weak<News>>>,
    pub bells: Bells,
    /// Counts the changes of any claim.
    pub changed: watch::Sender<u64>,
}

impl Leaders {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            groups: RwLock::default(),
            listeners: Mutex::default(),
            bells: Bells::default(),
            changed: watch::Sender::new(0),
        }
    }

    /// The claim with the highest term.
    pub fn claim(&self, group: GroupId) -> Option<Leader> {
        let groups = self.groups.read();
        let claims = groups.get(&group)?.claims.iter();
        claims.max_by_key(|claim| claim.term).cloned()
    }

    pub fn set_driver(&self, group: GroupId, driver: Option<Arc<Bell>>) {
        self.change(group, |group| group.driver = driver);
    }

    /// Has every replica's driver look again.
    pub fn ring_all(&self) {
        let groups = self.groups.read();
        let drivers = groups.values().filter_map(|group| group.driver.as_ref());
        drivers.for_each(|driver| self.bells.ring(driver));
    }

    pub fn set(&self, id: GroupId, node: NodeId, claim: Option<Leader>) {
        self.change(id, |group| {
            group.claims.retain(|claim| claim.member.node != node);
            group.claims.reserve_exact(claim.is_some().into());
            group.claims.extend(claim);
            if let Some(driver) = group.driver.as_ref().filter(|_| node != self.node) {
                self.bells.ring(driver);
            }
        });
        if node == self.node {
            for news in self.listeners.lock().iter().filter_map(Weak::upgrade) {
                news.groups.lock().insert(id);
                news.arrived.notify_one();
            }
        }
        self.changed.send_modify(|count| *count += 1);
    }

    fn change(&self, id: GroupId, change: impl FnOnce(&mut Group)) {
        let mut groups = self.groups.write();
        let group = groups.entry(id).or_default();
        change(group);
        if group.claims.is_empty() && group.driver.is_none() {
            groups.remove(&id);
        }
    }

    fn claimed_by(&self, node: NodeId) -> Vec<GroupId> {
        let groups = self.groups.read();
        let claimed = groups.iter().filter(|(_, it)| it.claim_of(node).is_some());
        claimed.map(|(&id, _)| id).collect()
    }

    /// Drops the claims of a node that is down.
    pub fn forget(&self, node: NodeId) {
        self.claimed_by(node)
            .into_iter()
            .for_each(|group| self.set(group, node, None));
    }

    /// Takes in a peer's heartbeat.
    pub fn hear(&self, node: NodeId, heartbeat: wire::Heartbeat) {
        for claim in heartbeat.claims {
            let replica = ReplicaId(claim.replica);
            let leader = Leader {
                member: Member { replica, node },
                term: claim.term,
                in_sync: claim.in_sync.into_iter().map(NodeId).collect(),
                is_prompt: claim.prompt,
                has_space: claim.has_space,
            };
            self.set(GroupId(claim.group), node, Some(leader));
        }
        for group in heartbeat.released_groups {
            self.set(GroupId(group), node, None);
        }
    }

    /// Has every peer sent a heartbeat at once.
    pub fn hurry_heartbeats(&self) {
        for news in self.listeners.lock().iter().filter_map(Weak::upgrade) {
            news.arrived.notify_one();
        }
    }

    /// News for a peer that knows nothing yet.
    pub fn listen(&self) -> Arc<News> {
        let news = Arc::new(News::default());
        let mut listeners = self.listeners.lock();
        listeners.retain(|news| news.strong_count() > 0);
        listeners.push(Arc::downgrade(&news));
        news.groups.lock().extend(self.claimed_by(self.node));
        news
    }

    /// The heartbeat that brings a peer up to date.
    pub fn tell(&self, news: &News) -> wire::Heartbeat {
        let changed = std::mem::take(&mut *news.groups.lock());
        let groups = self.groups.read();
        let mut heartbeat = wire::Heartbeat::default();
        for id in changed {
            match groups.get(&id).and_then(|group| group.claim_of(self.node)) {
                Some(claim) => heartbeat.claims.push(wire::LeaderClaim {
                    group: id.0,
                    replica: claim.member.replica.0,
                    term: claim.term,
                    in_sync: claim.in_sync.iter().map(|node| node.0).collect(),
                    prompt: claim.is_prompt,
                    has_space: claim.has_space,
                }),
                None => heartbeat.released_groups.push(id.0),
            }
        }
        heartbeat
    }
}
