//! Forms a cluster from `--peers`, and stops a node whose line or folder does not fit the others'.
//!
//! The lowest id founds, and only once every node has answered that it belongs to no cluster. It syncs the founding
//! before it tells anyone, and the others take it from whoever has it. So a crash at any step resumes, and nodes with
//! empty folders can never found a second cluster while one member of the first is left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use millrace_record::NodeId;
use millrace_store::{Changes, ReplicaId, Space, StoreError};
use prost::Message;
use tonic::service::Routes;
use uuid::Uuid;

use crate::wire::founding_service_client::FoundingServiceClient;
use crate::wire::founding_service_server::{FoundingService, FoundingServiceServer};
use crate::wire::{Founding, IntroduceRequest, Introduction};
use crate::{Cluster, JoinError};

const KEY: &[u8] = b"founding";
/// It divides evenly among one to four nodes, and six.
const COORDINATOR_SHARDS: u32 = 12;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);
/// A wait for peers is logged after this long.
const PATIENCE: Duration = Duration::from_secs(3);

struct Service(Arc<Cluster>);

#[tonic::async_trait]
impl FoundingService for Service {
    async fn introduce(
        &self,
        _: tonic::Request<IntroduceRequest>,
    ) -> Result<tonic::Response<Introduction>, tonic::Status> {
        Ok(tonic::Response::new(self.0.introduction()))
    }
}

async fn ask(address: &str) -> Option<Introduction> {
    let call = async {
        let channel = millrace_replication::endpoint(address)
            .ok()?
            .connect()
            .await
            .ok()?;
        FoundingServiceClient::new(channel)
            .introduce(IntroduceRequest {})
            .await
            .ok()
    };
    Some(
        tokio::time::timeout(ANSWER_TIMEOUT, call)
            .await
            .ok()??
            .into_inner(),
    )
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

    fn check_member_of(&self, founding: &Founding) -> Result<(), JoinError> {
        if !founding.incarnations.keys().eq(self.peers.keys()) {
            return Err(JoinError::OtherMembers {
                recorded: ids(&founding.incarnations),
                given: ids(&self.peers),
            });
        }
        if founding.incarnations.get(&self.node) != Some(&self.incarnation) {
            return Err(JoinError::Wiped {
                node: NodeId(self.node),
                cluster: founding.cluster.clone(),
            });
        }
        Ok(())
    }

    /// The founding that this node is to record, once `answers` allow one.
    fn decide(&self, answers: &BTreeMap<u32, Introduction>) -> Result<Option<Founding>, JoinError> {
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
        if let Some(founding) = answers.values().find_map(|other| other.founding.as_ref()) {
            return self
                .check_member_of(founding)
                .map(|()| Some(founding.clone()));
        }
        let founds =
            agreed.len() == self.peers.len() && self.peers.keys().next() == Some(&self.node);
        Ok(founds.then(|| Founding {
            cluster: Uuid::new_v4().to_string(),
            incarnations: agreed,
            coordinator_shards: COORDINATOR_SHARDS,
        }))
    }
}

impl Cluster {
    /// What to serve on the peer address.
    pub fn peer_routes(self: &Arc<Self>) -> Routes {
        self.replication
            .routes()
            .add_service(FoundingServiceServer::new(Service(self.clone())))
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
            founding: self.founding.get().cloned(),
        }
    }

    /// Asks every address in `--peers`, this node's own too. Returns this node's introduction and the answers.
    async fn ask_around(&self) -> (Introduction, BTreeMap<u32, Introduction>) {
        let own = self.introduction();
        let answers = own
            .peers
            .iter()
            .map(|(&node, address)| async move { Some((node, ask(address).await?)) });
        let answers = join_all(answers).await.into_iter().flatten().collect();
        (own, answers)
    }

    /// Loads the founding, if the node has one. That must come before it answers any peer.
    pub(crate) async fn recall_founding(&self) -> Result<(), JoinError> {
        if let Some((_, stored)) = self
            .store
            .scan(ReplicaId::NODE, Space::State, KEY, 1)
            .await?
            .pop()
            .filter(|(key, _)| key == KEY)
        {
            let founding =
                Founding::decode(stored).map_err(|error| JoinError::Metadata(error.to_string()))?;
            self.introduction().check_member_of(&founding)?;
            self.founding.get_or_init(|| founding);
        } else if self.store.identity().cluster.is_some() {
            return Err(JoinError::Metadata(
                "the folder names a cluster but has no record of its founding".into(),
            ));
        }
        Ok(())
    }

    /// Resolves once the node durably belongs to a cluster.
    pub(crate) async fn found(&self) -> Result<(Uuid, &Founding), JoinError> {
        let mut reported = Vec::new();
        let founding = loop {
            if let Some(founding) = self.founding.get() {
                break founding;
            }
            let (own, answers) = self.ask_around().await;
            if let Some(founding) = own.decide(&answers)? {
                let mut changes = Changes::new(ReplicaId::NODE);
                changes.set(Space::State, KEY, Some(founding.encode_to_vec().into()));
                self.store.commit(changes);
                self.store.checkpoint().await?;
                break self.founding.get_or_init(|| founding);
            }
            let silent: Vec<_> = own
                .peers
                .into_iter()
                .filter(|(node, _)| !answers.contains_key(node))
                .collect();
            if self.started.elapsed() > PATIENCE && reported != silent {
                for (node, address) in &silent {
                    if *node == own.node {
                        tracing::warn!(
                            "this node does not answer at {address}, where --peers has it; check --peer-listen"
                        );
                    } else {
                        tracing::info!(
                            "waiting for node {node} at {address} to found the cluster; start it, or correct --peers"
                        );
                    }
                }
                reported = silent;
            }
            tokio::time::sleep(PAUSE).await;
        };
        let cluster = uuid(&founding.cluster)?;
        if self.store.identity().cluster.is_none() {
            let store = self.store.clone();
            tokio::task::spawn_blocking(move || store.set_cluster(cluster))
                .await
                .map_err(|_| StoreError::Stopped)??;
        }
        Ok((cluster, founding))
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

pub fn uuid(text: &str) -> Result<Uuid, JoinError> {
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
        }
    }

    fn answers<const N: usize>(others: [Introduction; N]) -> BTreeMap<u32, Introduction> {
        others
            .into_iter()
            .map(|other| (other.node, other))
            .collect()
    }

    #[test]
    fn only_the_lowest_id_founds_and_only_once_all_have_answered() {
        assert_eq!(node(1).decide(&answers([node(2)])).unwrap(), None);
        assert_eq!(node(2).decide(&answers([node(1), node(3)])).unwrap(), None);
        let founding = node(1).decide(&answers([node(2), node(3)])).unwrap();
        assert_eq!(founding.as_ref().unwrap().incarnations[&3], "first 3");
        assert_eq!(
            node(3)
                .decide(&answers([Introduction {
                    founding: founding.clone(),
                    ..node(2)
                }]))
                .unwrap(),
            founding
        );
    }

    #[test]
    fn two_wiped_nodes_found_no_second_cluster() {
        let founding = node(1).decide(&answers([node(2), node(3)])).unwrap();
        let wiped = |id| Introduction {
            incarnation: "second".into(),
            ..node(id)
        };
        assert_eq!(wiped(1).decide(&answers([wiped(2)])).unwrap(), None);
        let survivor = Introduction {
            founding,
            ..node(3)
        };
        assert!(matches!(
            wiped(1).decide(&answers([wiped(2), survivor])),
            Err(JoinError::Wiped { .. })
        ));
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
        assert_eq!(node(1).decide(&answers([later, node(3)])).unwrap(), None);
    }
}
