//! Forms a cluster from `--peers`, and stops a node whose line or folder does not fit the others'.
//!
//! The lowest id founds, and only once every node has answered that it belongs to no cluster. It syncs the founding
//! before it tells anyone, and the others take it from whoever has it. So a crash at any step resumes, and nodes with
//! empty folders can never found a second cluster while one member of the first is left: they ask to be admitted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use millrace_record::NodeId;
use millrace_store::{Changes, ReplicaId, Space, StoreError};
use prost::Message;
use tonic::service::Routes;
use uuid::Uuid;

use crate::wire::founding_service_server::{FoundingService, FoundingServiceServer};
use crate::wire::{
    Admission, Contact, Founding, IntroduceRequest, Introduction, NodeRecord, Roster,
};
use crate::{Cluster, JoinError};

const KEY: &[u8] = b"admission";
/// It divides evenly among one to four nodes, and six.
const COORDINATOR_SHARDS: u32 = 12;
const PAUSE: Duration = Duration::from_millis(100);
/// A wait for peers is logged after this long.
const PATIENCE: Duration = Duration::from_secs(3);

struct Service(Arc<Cluster>);

#[tonic::async_trait]
impl FoundingService for Service {
    async fn introduce(
        &self,
        call: tonic::Request<IntroduceRequest>,
    ) -> Result<tonic::Response<Introduction>, tonic::Status> {
        let IntroduceRequest { founding, roster } = call.into_inner();
        self.0.hear_of(founding, roster);
        Ok(tonic::Response::new(self.0.introduction()))
    }

    async fn admit(
        &self,
        call: tonic::Request<NodeRecord>,
    ) -> Result<tonic::Response<Admission>, tonic::Status> {
        self.0
            .admit(call.into_inner())
            .await
            .map(tonic::Response::new)
    }
}

/// How a node that belongs to no cluster is to go on.
#[derive(Debug, PartialEq)]
enum Next {
    Wait,
    /// As one of the founders.
    Record(Founding),
    /// Ask this node of `--peers` for admission.
    Apply(u32),
}

fn line(peers: &BTreeMap<u32, String>) -> String {
    peers
        .iter()
        .map(|(node, address)| format!("{node}={address}"))
        .collect::<Vec<_>>()
        .join(",")
}

fn ids(nodes: &BTreeMap<u32, String>) -> String {
    nodes
        .keys()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

impl Introduction {
    /// What is amiss, if `other` answers at this node's address for `expected`.
    fn misplaces(&self, expected: u32, other: &Introduction) -> Option<JoinError> {
        let address = self.peers[&expected].clone();
        if other.node != expected {
            Some(JoinError::WrongAddress {
                address,
                expected: NodeId(expected),
                found: NodeId(other.node),
            })
        } else {
            (expected == self.node && other.incarnation != self.incarnation).then_some(
                JoinError::Twin {
                    node: NodeId(expected),
                    address,
                },
            )
        }
    }

    fn admission(&self, founding: Founding) -> Admission {
        let contacts = founding.incarnations.iter().map(|(&node, incarnation)| {
            let peer_address = self.peers.get(&node).cloned().unwrap_or_default();
            (
                node,
                Contact {
                    incarnation: incarnation.clone(),
                    peer_address,
                },
            )
        });
        Admission {
            roster: Some(Roster {
                version: 0,
                nodes: contacts.collect(),
            }),
            replica: founding.incarnations.range(..=self.node).count() as u64,
            founding: Some(founding),
        }
    }

    fn decide(&self, answers: &BTreeMap<u32, Introduction>) -> Result<Next, JoinError> {
        let mut agreed = BTreeMap::from([(self.node, self.incarnation.clone())]);
        for (&node, other) in answers {
            let differs = || JoinError::DifferentPeers {
                node: NodeId(node),
                theirs: line(&other.peers),
                ours: line(&self.peers),
            };
            let fault = self
                .misplaces(node, other)
                .or_else(|| (other.founding.is_none() && other.peers != self.peers).then(differs));
            match fault {
                // A newcomer's mistake must not stop a node that was waiting in good order.
                Some(_) if other.uptime_ms < self.uptime_ms && other.peers != self.peers => {}
                Some(fault) => return Err(fault),
                None => drop(agreed.insert(node, other.incarnation.clone())),
            }
        }
        let members = answers
            .values()
            .filter_map(|other| Some((other, other.founding.as_ref()?)));
        // A different one each time, in case one is cut off from the rest.
        let members: Vec<_> = members.collect();
        if let Some(&(member, founding)) =
            members.get(self.uptime_ms as usize % members.len().max(1))
        {
            let is_listed = member
                .roster
                .as_ref()
                .is_some_and(|it| it.nodes.contains_key(&self.node));
            return match founding.incarnations.get(&self.node) {
                Some(incarnation) if *incarnation == self.incarnation => {
                    Ok(Next::Record(founding.clone()))
                }
                None if !is_listed => Err(JoinError::OtherMembers {
                    recorded: ids(&founding.incarnations),
                    given: ids(&self.peers),
                }),
                _ => Ok(Next::Apply(member.node)),
            };
        }
        // Nodes that have all been damaged at once must not start the offsets over.
        let founds = agreed.len() == self.peers.len()
            && self.peers.keys().next() == Some(&self.node)
            && !answers.values().chain([self]).any(|it| it.was_member);
        if !founds {
            return Ok(Next::Wait);
        }
        Ok(Next::Record(Founding {
            cluster: Uuid::new_v4().to_string(),
            incarnations: agreed,
            coordinator_shards: COORDINATOR_SHARDS,
        }))
    }
}

impl Cluster {
    /// What to serve on the peer address, beside replication's lanes.
    pub fn peer_routes(self: &Arc<Self>) -> Routes {
        Routes::new(FoundingServiceServer::new(Service(self.clone())))
    }

    pub(crate) fn founding(&self) -> Option<&Founding> {
        self.admission.get()?.founding.as_ref()
    }

    fn introduction(&self) -> Introduction {
        let identity = self.store.identity();
        Introduction {
            node: identity.node.0,
            incarnation: identity.incarnation.to_string(),
            peers: self
                .settings
                .peers
                .iter()
                .map(|(node, address)| (node.0, address.clone()))
                .collect(),
            uptime_ms: self.started.elapsed().as_millis() as u64,
            founding: self.founding().cloned(),
            roster: Some(self.roster.lock().clone()),
            was_member: self.was_member,
        }
    }

    /// Asks every address in `--peers`, this node's own too. Returns this node's introduction and the answers.
    async fn ask_around(&self) -> (Introduction, BTreeMap<u32, Introduction>) {
        let own = self.introduction();
        let answers = own.peers.iter().map(|(&node, address)| async move {
            Some((node, self.ask(address, IntroduceRequest::default()).await?))
        });
        let answers = join_all(answers).await.into_iter().flatten().collect();
        (own, answers)
    }

    /// Loads the admission, if the node has one. That must come before it answers any peer.
    pub(crate) async fn recall_founding(&self) -> Result<(), JoinError> {
        if let Some((_, stored)) = self
            .store
            .scan(ReplicaId::NODE, Space::State, KEY, 1)
            .await?
            .pop()
            .filter(|(key, _)| key == KEY)
        {
            let admission = Admission::decode(stored)
                .map_err(|error| JoinError::Metadata(error.to_string()))?;
            self.admission.get_or_init(|| admission);
        } else if self.store.identity().cluster.is_some() {
            return Err(JoinError::Metadata(
                "the folder names a cluster but has no record of its founding".into(),
            ));
        }
        Ok(())
    }

    /// Resolves once the node durably belongs to a cluster.
    pub(crate) async fn found(&self) -> Result<(&Founding, &Admission), JoinError> {
        let mut reported = Vec::new();
        let admission = loop {
            if let Some(admission) = self.admission.get() {
                break admission;
            }
            match self.seek_admission().await? {
                Ok(admission) => {
                    let mut changes = Changes::new(ReplicaId::NODE);
                    changes.set(Space::State, KEY, Some(admission.encode_to_vec().into()));
                    self.store.commit(changes);
                    self.store.checkpoint().await?;
                    break self.admission.get_or_init(|| admission);
                }
                Err(obstacles) if self.started.elapsed() > PATIENCE && reported != obstacles => {
                    obstacles
                        .iter()
                        .for_each(|obstacle| tracing::warn!("{obstacle}"));
                    reported = obstacles;
                }
                Err(_) => {}
            }
            tokio::time::sleep(PAUSE).await;
        };
        let founding = self
            .founding()
            .ok_or_else(|| JoinError::Metadata("its admission names no cluster".into()))?;
        let cluster = uuid(&founding.cluster)?;
        if self.store.identity().cluster.is_none() {
            let store = self.store.clone();
            tokio::task::spawn_blocking(move || store.set_cluster(cluster))
                .await
                .map_err(|_| StoreError::Stopped)??;
        }
        Ok((founding, admission))
    }

    /// Tries once. The inner error lists what the node is waiting for.
    async fn seek_admission(&self) -> Result<Result<Admission, Vec<String>>, JoinError> {
        let apply = async |address: &str| {
            let applied = self.apply_at(address).await?;
            Ok(applied.map_err(|why| vec![format!("waiting to join the cluster: {why}")]))
        };
        if let Some(address) = &self.settings.join {
            return apply(address).await;
        }
        let (own, answers) = self.ask_around().await;
        let silent = own
            .peers
            .iter()
            .filter(|(node, _)| !answers.contains_key(node));
        let obstacles = silent.map(|(node, address)| match *node == own.node {
            true => format!("this node does not answer at {address}, where --peers has it; check --peer-listen"),
            false => format!("waiting for node {node} at {address} to found the cluster; start it, or correct --peers"),
        });
        match own.decide(&answers)? {
            Next::Wait if own.was_member => Ok(Err(vec![
                "this node has set a damaged folder aside, and waits for a member of its cluster; start one, and name it in --peers or --join. To found a new cluster instead, empty every node's data folder".into(),
            ])),
            Next::Wait => Ok(Err(obstacles.collect())),
            Next::Record(founding) => Ok(Ok(own.admission(founding))),
            Next::Apply(node) => apply(&own.peers[&node]).await,
        }
    }

    /// Resolves once a peer of the same cluster has answered. After that, no other node's mistake can stop this one.
    pub(crate) async fn check_company(&self, cluster: &str) -> Result<(), JoinError> {
        while self.settings.peers.len() > 1 {
            let (own, answers) = self.ask_around().await;
            let founded = answers.iter().filter_map(|(&node, other)| {
                Some((node, other, &other.founding.as_ref()?.cluster))
            });
            let (ours, foreign): (Vec<_>, Vec<_>) =
                founded.partition(|(_, _, theirs)| *theirs == cluster);
            if foreign.len() * 2 > own.peers.len() {
                return Err(JoinError::OtherCluster {
                    ours: cluster.into(),
                    theirs: foreign[0].2.clone(),
                });
            }
            ours.iter()
                .find_map(|(node, other, _)| own.misplaces(*node, other))
                .map_or(Ok(()), Err)?;
            if ours.iter().any(|(node, ..)| *node != own.node) {
                break;
            }
            tokio::time::sleep(PAUSE * 5).await;
        }
        Ok(())
    }
}

fn uuid(text: &str) -> Result<Uuid, JoinError> {
    text.parse()
        .map_err(|_| JoinError::Metadata(format!("{text:?} is not a UUID")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(node: u32) -> Introduction {
        let peers = (1..=3)
            .map(|node| (node, format!("host{node}:1")))
            .collect();
        Introduction {
            node,
            incarnation: format!("first {node}"),
            peers,
            uptime_ms: 100,
            founding: None,
            roster: None,
            was_member: false,
        }
    }

    fn answers<const N: usize>(others: [Introduction; N]) -> BTreeMap<u32, Introduction> {
        others
            .into_iter()
            .map(|other| (other.node, other))
            .collect()
    }

    /// Node `id`, once nodes 1 to 3 have founded a cluster.
    fn member(id: u32) -> Introduction {
        let Next::Record(founding) = node(1).decide(&answers([node(2), node(3)])).unwrap() else {
            panic!("the lowest id founds");
        };
        Introduction {
            founding: Some(founding),
            ..node(id)
        }
    }

    #[test]
    fn only_the_lowest_id_founds_and_only_once_all_have_answered() {
        assert_eq!(node(1).decide(&answers([node(2)])).unwrap(), Next::Wait);
        assert_eq!(
            node(2).decide(&answers([node(1), node(3)])).unwrap(),
            Next::Wait
        );
        let member = member(2);
        let founding = member.founding.clone().unwrap();
        assert_eq!(founding.incarnations[&3], "first 3");
        assert_eq!(
            node(3).decide(&answers([member])).unwrap(),
            Next::Record(founding)
        );
    }

    #[test]
    fn two_wiped_nodes_found_no_second_cluster() {
        let wiped = |id| Introduction {
            incarnation: "second".into(),
            ..node(id)
        };
        assert_eq!(wiped(1).decide(&answers([wiped(2)])).unwrap(), Next::Wait);
        assert_eq!(
            wiped(1).decide(&answers([wiped(2), member(3)])).unwrap(),
            Next::Apply(3)
        );
    }

    #[test]
    fn no_cluster_is_founded_with_a_node_that_has_set_a_folder_aside() {
        let damaged = |id| Introduction {
            was_member: true,
            ..node(id)
        };
        assert_eq!(
            damaged(1).decide(&answers([node(2), node(3)])).unwrap(),
            Next::Wait
        );
        assert_eq!(
            node(1).decide(&answers([node(2), damaged(3)])).unwrap(),
            Next::Wait
        );
    }

    #[test]
    fn of_two_nodes_with_different_lines_the_later_stops_and_the_earlier_waits() {
        let mut later = Introduction {
            uptime_ms: 1,
            ..node(2)
        };
        later.peers.remove(&3);
        assert!(matches!(
            later.decide(&answers([node(1)])),
            Err(JoinError::DifferentPeers { .. })
        ));
        assert_eq!(
            node(1).decide(&answers([later, node(3)])).unwrap(),
            Next::Wait
        );
    }
}
