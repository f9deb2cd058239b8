//! Keeps a `cluster recover` that was run on a minority from stopping the majority.
//!
//! 1. Node 3 is cut off. Nodes 1 and 2 go on acknowledging writes.
//! 2. An operator runs `cluster recover` on node 3, which gives up nodes 1 and 2.
//! 3. The link heals, and nodes 1 and 2 hear of a later roster without them.
//!
//! If nodes 1 and 2 obeyed that roster, nothing would serve what they had acknowledged. So a node obeys only if it
//! cannot be part of a majority, or if it has just been started and so really was down. Otherwise both sides say so,
//! and the recovered side gives way while it hears that majority, or clients that know every address would write to
//! either.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_replication::Replication;
use millrace_store::Store;
use parking_lot::Mutex;

use crate::node_keys::{self, SPLIT};
use crate::recent::Recent;
use crate::state::GROUP;
use crate::wire::{Contact, Roster};
use crate::{Catalog, JoinError};

/// What this node knows of nodes that have its cluster's id and go on apart from it.
pub struct Split {
    /// This process has been part of a majority, and had not heard by then that it was given up.
    has_served: AtomicBool,
    /// The roster that this node's majority has refused. The roster is on disk, so that a restart does not stop the
    /// majority.
    refused: Mutex<Roster>,
    /// The nodes on the other side, while they are heard from.
    other_side: Recent<Vec<u32>>,
    /// Since when a majority that this side has given up is heard to be working.
    outvoted_since: Recent<Instant>,
}

impl Split {
    pub async fn load(store: &Store) -> Result<Self, JoinError> {
        Ok(Self {
            has_served: false.into(),
            refused: Mutex::new(node_keys::load(store, SPLIT).await?.unwrap_or_default()),
            other_side: Recent::default(),
            outvoted_since: Recent::default(),
        })
    }

    pub fn has_served(&self) -> bool {
        self.has_served.load(Relaxed)
    }

    pub fn note_service(&self) {
        self.has_served.store(true, Relaxed);
    }

    /// Whether this node is to go on in spite of `theirs`, a later roster than `ours` that leaves it out.
    /// `fellow_has_served` is whether a node that `theirs` leaves out too has said that it has served.
    pub async fn refuses(
        &self,
        Rosters { ours, theirs }: Rosters<'_>,
        fellow_has_served: bool,
        catalog: &Catalog,
        replication: &Replication,
        store: &Store,
    ) -> Result<bool, JoinError> {
        let is_left_out = |node: u32| {
            let contact = ours.nodes.get(&node);
            contact.is_some_and(|it| !theirs.lists(&it.incarnation))
        };
        let was_refused = {
            let refused = self.refused.lock();
            let mut nodes = refused.nodes.values();
            nodes.any(|it| theirs.lists(&it.incarnation))
        };
        if !(self.has_served() || fellow_has_served || was_refused) {
            return Ok(false);
        }
        let leader = replication.leader(GROUP);
        let has_majority = leader.is_some_and(|it| is_left_out(it.member.node.0))
            && replication.is_led(GROUP).await;
        let plan = catalog.plan();
        let voters = plan.members[..plan.voters].iter();
        // Without a recovery, nodes leave one by one with a majority's consent, and never make a majority again.
        let may_regain_majority = theirs.recoveries() > ours.recoveries()
            && voters.filter(|it| is_left_out(it.node.0)).count() * 2 > plan.voters;
        if has_majority && !was_refused {
            node_keys::save(store, SPLIT, theirs).await?;
            self.refused.lock().clone_from(theirs);
        }
        Ok(has_majority || may_regain_majority)
    }

    /// Notes that `nodes` go on apart from this node.
    pub fn note_other_side(&self, nodes: &BTreeMap<u32, Contact>) {
        let is_news = self.other_side.get().is_none();
        self.other_side.set(nodes.keys().copied().collect());
        if let Some(problem) = self.problem().filter(|_| is_news) {
            tracing::error!("this node {problem}");
        }
    }

    /// Notes that the nodes which this side has given up are a working majority.
    pub fn note_outvoted(&self) {
        let since = self.outvoted_since.get().unwrap_or_else(Instant::now);
        self.outvoted_since.set(since);
    }

    /// Says why this node must give way, once it has heard such a majority for `patience`.
    pub fn check_outvoted(&self, patience: Duration) -> Result<(), String> {
        match self.outvoted_since.get() {
            Some(since) if since.elapsed() >= patience => Err(
                "the nodes that `cluster recover` gave up are still a working majority, so this node gives way to them; use those nodes, and follow \"A split cluster\" in docs/operations.md".into(),
            ),
            _ => Ok(()),
        }
    }

    pub fn is_on_other_side(&self, node: u32) -> bool {
        self.other_side.get().is_some_and(|it| it.contains(&node))
    }

    /// What an operator must be told of this node, while the other side is heard from.
    pub fn problem(&self) -> Option<String> {
        let nodes = self.other_side.get()?;
        let nodes = Vec::from_iter(nodes.iter().map(|node| format!("node {node}")));
        Some(format!(
            "has found that the cluster is split in two, because `cluster recover` gave up nodes that were only cut off. The other side is {}, and each side may have records that the other lacks; keep every data folder, and follow \"A split cluster\" in docs/operations.md",
            nodes.join(" and ")
        ))
    }
}

/// The roster that this node goes by, and another node's.
pub struct Rosters<'a> {
    pub ours: &'a Roster,
    pub theirs: &'a Roster,
}
