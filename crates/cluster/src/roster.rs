//! Keeps this node talking to the cluster's present nodes, and notices when it is no longer one of them.
//!
//! The metadata says who they are. But a node that was away may know none of those that could bring its copy up to date,
//! so while any peer is down it also swaps lists with the others, and each takes the later.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use millrace_record::NodeId;
use millrace_replication::{Peer, next_tick};

use crate::machine::Metadata;
use crate::wire::{Founding, IntroduceRequest, Roster};
use crate::{Cluster, JoinError};

const TICK: Duration = Duration::from_millis(100);
const ASK_INTERVAL: Duration = Duration::from_secs(1);

impl Cluster {
    /// Takes `roster` unless the one in use is later, and returns the one in use.
    pub(crate) fn adopt(&self, mut roster: Roster) -> Roster {
        let mut known = self.roster.lock();
        let is_later = roster.version > known.version || known.nodes.is_empty();
        if let Some(founding) = self.founding().filter(|_| is_later) {
            for (id, node) in &mut roster.nodes {
                let is_founder = founding.incarnations.get(id) == Some(&node.incarnation);
                let given = self.settings.peers.get(&NodeId(*id)).filter(|_| is_founder);
                let earlier = known.nodes.get(id).filter(|_| node.peer_address.is_empty());
                if let Some(address) = given.or(earlier.map(|it| &it.peer_address)) {
                    node.peer_address.clone_from(address);
                }
            }
            let others = roster
                .nodes
                .iter()
                .filter(|(id, _)| **id != self.replication.node().0);
            let others = others.filter_map(|(&id, node)| {
                Some(Peer {
                    node: NodeId(id),
                    incarnation: node.incarnation.parse().ok()?,
                    address: node.peer_address.clone(),
                })
            });
            self.replication.join(
                founding.cluster.parse().unwrap_or_default(),
                others.collect(),
            );
            *known = roster;
        }
        known.clone()
    }

    /// Adopts another node's roster, if that node is of this cluster.
    pub(crate) fn hear_of(&self, founding: Option<Founding>, roster: Option<Roster>) {
        if let Some(roster) = roster.filter(|_| founding.as_ref() == self.founding()) {
            self.adopt(roster);
        }
    }

    /// Resolves once this node has been removed from the cluster.
    pub(crate) async fn follow_roster(&self, metadata: &Metadata) -> Result<(), JoinError> {
        let (identity, mut version) = (self.store.identity(), None);
        let following = async {
            loop {
                if version.replace(metadata.version()) != version {
                    let roster = metadata.state.read().roster();
                    self.adopt(roster);
                }
                if self.replication.is_missed_elsewhere() && metadata.state.read().topics.is_empty()
                {
                    return Err(JoinError::MissedElsewhere(identity.node));
                }
                let own = self
                    .roster
                    .lock()
                    .nodes
                    .get(&identity.node.0)
                    .map(|it| it.incarnation.parse::<uuid::Uuid>());
                match own {
                    None => return Ok(()),
                    Some(Ok(incarnation)) if incarnation == identity.incarnation => {
                        next_tick(TICK).await
                    }
                    Some(_) => return Err(JoinError::Replaced(identity.node)),
                }
            }
        };
        let asking = async {
            loop {
                let next = Instant::now() + ASK_INTERVAL;
                self.ask_for_rosters().await;
                tokio::time::sleep_until(next.into()).await;
            }
        };
        tokio::select! {
            ended = following => ended,
            never = asking => never,
        }
    }

    async fn ask_for_rosters(&self) {
        let roster = self.roster.lock().clone();
        let known = &roster.nodes;
        if known.keys().all(|&id| self.replication.is_up(NodeId(id))) {
            return;
        }
        let addresses = known
            .values()
            .map(|it| &it.peer_address)
            .chain(&self.settings.join);
        join_all(addresses.map(async |address| {
            let own = IntroduceRequest {
                founding: self.founding().cloned(),
                roster: Some(roster.clone()),
            };
            if let Some(other) = self.ask(address, own).await {
                self.hear_of(other.founding, other.roster);
            }
        }))
        .await;
    }
}
