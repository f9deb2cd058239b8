//! Moves replicas. The controller records a few moves at a time, and each Raft group's leader carries out its own.
//!
//! All that is wanted or under way is in the metadata, so any node may restart at any point.

mod window;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use millrace_pacing::{next_tick, scan_interval};
use millrace_record::NodeId;
use millrace_replication::{GroupId, GroupPlan, Member, Replication};

use self::window::{Class, Windows};
use crate::Freshness::Current;
use crate::growth::{self, DEFAULT_REPLICAS};
use crate::planner::{Family, Host, Hosts, Placed, move_leaders, move_replicas};
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{Move, Moves};
use crate::{Catalog, MetadataClient, Topic, member_key};

const TICK: Duration = Duration::from_millis(100);
/// How often the plans are looked over while nothing that they depend on seems to have changed.
const REVIEW: Duration = Duration::from_secs(5);

fn placed(plan: &GroupPlan) -> Placed {
    Placed {
        id: plan.id,
        nodes: plan.members.iter().map(|member| member.node).collect(),
        is_moving: plan.moving.is_some(),
    }
}

/// The node of a Raft group's newest replica.
fn newcomer(plan: &GroupPlan) -> Option<NodeId> {
    Some(plan.members.iter().max_by_key(|it| it.replica)?.node)
}

/// Plans and carries out the moves of replicas and leaders.
pub struct Balancer {
    pub metadata: Arc<MetadataClient>,
    pub replication: Arc<Replication>,
}

impl Balancer {
    /// The shards and the topics, which are each spread by themselves.
    fn families(&self, state: &State) -> [Vec<Family>; 2] {
        let viable = |plan: &GroupPlan| {
            let mut placed = placed(plan);
            let is_viable = |&node: &NodeId| Some(node) != self.stalled_newcomer(plan);
            placed.nodes.retain(is_viable);
            placed
        };
        let can_move = |plan: &&GroupPlan| !self.awaits_only_replica(plan);
        let family = |replicas, plans: &[GroupPlan]| Family {
            replicas,
            groups: plans.iter().filter(can_move).map(viable).collect(),
            is_assigned: false,
        };
        let replicas = |topic: &Topic| match self.metadata.node.founding() {
            Some(founding) if growth::is_due(topic, state, founding) => DEFAULT_REPLICAS,
            _ => topic.replicas as usize,
        };
        let topics = state.topics.values().map(|it| Family {
            is_assigned: it.is_assigned,
            ..family(replicas(it), &it.partitions)
        });
        let shards = family(growth::shard_replicas(state), &state.shards);
        [vec![shards], topics.collect()]
    }

    /// Whether a Raft group's only replica is down or lost. Nothing could fill another, and only a Raft group that
    /// still has a single replica is salvaged.
    fn awaits_only_replica(&self, plan: &GroupPlan) -> bool {
        let is_down = |it: Member| !self.replication.is_up(it.node);
        plan.is_stranded() || plan.holders().count() == 1 && plan.holders().all(is_down)
    }

    /// The node that a replica is moving to, if it has filled up on the way. Another is to be found.
    fn stalled_newcomer(&self, plan: &GroupPlan) -> Option<NodeId> {
        plan.moving.as_ref()?.leaving.first()?;
        let node = newcomer(plan)?;
        (self.replication.is_full(node)
            && !self.replication.leader(plan.id)?.in_sync.contains(&node))
        .then_some(node)
    }

    /// The kind of a Raft group's move, if this node leads the group.
    fn class_of(&self, state: &State, id: GroupId) -> Option<Class> {
        if self.replication.leader(id)?.member.node != self.replication.node() {
            None
        } else if !state.groups.contains_key(&id) {
            Some(Class::System)
        } else if self.replication.is_fit(newcomer(state.plan(id)?)?) {
            Some(Class::Ready)
        } else {
            Some(Class::Blocked)
        }
    }

    /// Membership reconciliation: brings the Raft groups that this node leads to their plans, for ever.
    pub async fn reconcile(&self, catalog: &Catalog) -> Infallible {
        let mut windows = Windows::new(Instant::now());
        loop {
            next_tick(TICK).await;
            let moving = {
                let state = catalog.state.read();
                let class_of = |id| self.class_of(&state, id);
                windows.advance(&state.moving, class_of, Instant::now())
            };
            let view = |&id| Some((id, self.replication.replicas().membership_view(id)?));
            let views = Vec::from_iter(moving.iter().filter_map(view));
            if views.is_empty() || self.metadata.catalog(Current).await.is_err() {
                continue;
            }
            let steps = views.into_iter().filter_map(|(id, membership_view)| {
                let state = catalog.state.read();
                let plan = state.plan(id).filter(|it| it.moving.is_some())?.clone();
                let settled = Move {
                    group: id.0,
                    epoch: plan.epoch,
                    nodes: Vec::new(),
                };
                Some(async move { membership_view.reconcile(&plan).await.then_some(settled) })
            });
            let settled = join_all(steps).await;
            let moves: Vec<_> = settled.into_iter().flatten().collect();
            if !moves.is_empty() {
                drop(self.metadata.propose(Kind::Settled(Moves { moves })).await);
            }
        }
    }

    /// Records the next moves whenever this node leads the metadata, for ever.
    pub async fn plan_moves(&self, catalog: &Catalog) -> Infallible {
        let mut seen = None;
        let mut reviewed = Instant::now();
        let mut calm_since = Instant::now();
        loop {
            next_tick(TICK).await;
            if !self.metadata.is_controller() {
                (seen, calm_since) = (None, Instant::now());
                continue;
            }
            let version = catalog.version();
            let hosts = self.hosts(&catalog.state.read());
            if hosts.values().any(|host| !host.is_up) {
                calm_since = Instant::now();
            }
            let is_calm = calm_since.elapsed() > self.metadata.node.settings.return_after;
            let present = Some((version, hosts.clone(), is_calm));
            let review = scan_interval(REVIEW, catalog.state.read().groups.len());
            if seen == present && reviewed.elapsed() < review {
                continue;
            }
            (seen, reviewed) = (present, Instant::now());
            let next = self.next_command(&catalog.state.read(), &hosts, is_calm);
            if let Some(command) = next
                && self.metadata.propose(command).await.is_err()
            {
                seen = None;
            }
        }
    }

    fn hosts(&self, state: &State) -> Hosts {
        let staying = state.nodes.iter().filter(|(_, node)| !node.draining);
        let hosts = staying.map(|(&id, node)| {
            let host = Host {
                rack: node.rack.clone(),
                is_up: self.replication.is_up(id),
                is_full: self.replication.is_full(id),
            };
            (id, host)
        });
        hosts.collect()
    }

    fn next_command(&self, state: &State, hosts: &Hosts, is_calm: bool) -> Option<Kind> {
        if let Some(renewal) = member_key::renewal(state) {
            return Some(renewal);
        }
        if let Some(growth) = growth::due_topics(state, self.metadata.node.founding()?) {
            return Some(Kind::GrowTopics(growth));
        }
        // A move that waits for a node holds up no other.
        let moving = state.moving.iter().filter_map(|&id| state.plan(id));
        let advancing = moving.filter(|plan| {
            let mut members = plan.members.iter();
            members.all(|it| self.replication.is_fit(it.node))
                && self.replication.has_majority(plan)
                && !plan.is_stranded()
        });
        let max_moves = self.metadata.node.settings.max_moves;
        let mut slots = max_moves.saturating_sub(advancing.count());
        let families = self.families(state);
        let is_whole = hosts.values().all(|host| host.is_up);
        let balancing = state.counters.balancing && is_whole;
        let plan = |families: &Vec<Family>| move_replicas(hosts, families, balancing, &mut slots);
        let mut moves = Vec::from_iter(families.iter().flat_map(plan));
        moves.extend(self.dismissal(state));
        if moves.is_empty()
            && state.moving.is_empty()
            && (balancing || is_calm)
            && hosts.len() == state.nodes.len()
        {
            moves.extend(families.iter().flat_map(|it| move_leaders(it, slots)));
            if moves.is_empty() && balancing {
                return Some(Kind::Balance(false));
            }
        }
        let moves = moves.into_iter().filter_map(|Placed { id, nodes, .. }| {
            let nodes = nodes.iter().map(|node| node.0).collect();
            Some(Move {
                group: id.0,
                epoch: state.plan(id)?.epoch,
                nodes,
            })
        });
        let moves: Vec<_> = moves.collect();
        (!moves.is_empty()).then_some(Kind::Moves(Moves { moves }))
    }

    /// Takes the nodes that have been emptied out of the metadata's own Raft group, which is what removes them.
    ///
    /// A node first deletes its replicas, unless it is down or full. A full one may lack the space to record that.
    fn dismissal(&self, state: &State) -> Option<Placed> {
        let mut metadata = placed(&state.metadata);
        metadata.nodes.retain(|&node| {
            state.takes_replicas(node)
                || state.plans().any(|plan| plan.replica_on(node).is_some())
                || self.replication.is_fit(node) && state.doomed.values().any(|&it| it == node)
        });
        (metadata.nodes.len() < state.metadata.members.len()).then_some(metadata)
    }

    /// About how many Raft groups are moving or have yet to.
    pub fn moves_left(&self, state: &State) -> usize {
        let mut hosts = self.hosts(state);
        hosts.values_mut().for_each(|host| host.is_up = true);
        let families = self.families(state);
        let balancing = state.counters.balancing;
        let moves = families.map(|it| move_replicas(&hosts, &it, balancing, &mut { usize::MAX }));
        let moves = moves.iter().flatten();
        let waiting = moves.filter(|it| !state.moving.contains(&it.id));
        state.moving.len() + waiting.count()
    }
}
