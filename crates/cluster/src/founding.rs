//! Forms a cluster from `--peers`, and stops a node whose line or folder does not fit the others'.
//!
//! The lowest id founds, and only once every node has answered that it belongs to no cluster. The founder fsyncs the
//! founding before it tells anyone, and the others take it from any node. So a crash at any step resumes, and nodes
//! with empty folders can never found a second cluster while one member of the first is left: they ask to be admitted.
//! The rule holds even if `--peers` names no member that is left, because the members keep calling a node that is down.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use futures_util::future::join_all;
use millrace_record::NodeId;
use millrace_store::{ReplicaId, StoreError};
use tokio::time::timeout;
use tonic::{Code, Status};
use uuid::Uuid;

use crate::discovery::{ASK_INTERVAL, Discovery};
use crate::local_node::LocalNode;
use crate::node_keys::{self, CONTACT};
use crate::wire::{Admission, Contact, Founding, IntroduceRequest, Introduction, Roster};
use crate::{JoinError, Logins};

/// Twelve shards divide evenly among one to four nodes, and six.
const COORDINATOR_SHARDS: u32 = 12;
const PAUSE: Duration = Duration::from_millis(100);
/// Founders listen this long first, so that a cluster which is looking for one of them has called.
const LISTENING_MS: u64 = ASK_INTERVAL.as_millis() as u64 * 3 / 2;
/// A wait for peers is logged after this long.
const PATIENCE: Duration = Duration::from_secs(3);

/// Enough for a peer to wait out an election.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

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
    let entry = |(node, address)| format!("{node}={address}");
    Vec::from_iter(peers.iter().map(entry)).join(",")
}

fn ids(nodes: &BTreeMap<u32, String>) -> String {
    Vec::from_iter(nodes.keys().map(u32::to_string)).join(", ")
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
            let is_twin = expected == self.node && other.incarnation != self.incarnation;
            let node = NodeId(expected);
            is_twin.then_some(JoinError::Twin { node, address })
        }
    }

    /// Whether `other` is a member of a cluster that has this node's id at this node's address.
    fn is_expected_by(&self, other: &Introduction) -> bool {
        let roster = other.roster.as_ref();
        let listed = roster.and_then(|it| it.nodes.get(&self.node));
        other.node != self.node && listed.map(|it| &it.peer_address) == self.peers.get(&self.node)
    }

    fn admission(&self, founding: Founding) -> Admission {
        let contacts = founding.incarnations.iter().map(|(&node, incarnation)| {
            let peer_address = self.peers.get(&node).cloned().unwrap_or_default();
            let contact = Contact {
                incarnation: incarnation.clone(),
                peer_address,
            };
            (node, contact)
        });
        Admission {
            roster: Some(Roster {
                version: 0,
                nodes: contacts.collect(),
            }),
            replica: founding.incarnations.range(..=self.node).count() as u64,
            founding: Some(founding),
            is_guarded: true,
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
            let has_other_line = other.founding.is_none() && other.peers != self.peers;
            let misplaced = self.misplaces(node, other);
            match misplaced.or_else(|| has_other_line.then(differs)) {
                // A later member may have taken over a founder's address.
                Some(_) if node != self.node && self.is_expected_by(other) => {}
                // A newcomer's mistake must not stop a node that was waiting in good order.
                Some(_) if other.uptime_ms < self.uptime_ms && other.peers != self.peers => {}
                Some(fault) => return Err(fault),
                None => drop(agreed.insert(node, other.incarnation.clone())),
            }
        }
        let members = answers
            .iter()
            .filter_map(|(&entry, other)| Some((entry, other, other.founding.as_ref()?)));
        // A different member each time, in case one is cut off from the rest.
        let members: Vec<_> = members.collect();
        if let Some(&(entry, member, founding)) =
            members.get(self.uptime_ms as usize % members.len().max(1))
        {
            let roster = member.roster.as_ref();
            let is_listed = roster.is_some_and(|it| it.nodes.contains_key(&self.node));
            return match founding.incarnations.get(&self.node) {
                Some(incarnation) if *incarnation == self.incarnation => {
                    Ok(Next::Record(founding.clone()))
                }
                None if !is_listed => Err(JoinError::OtherMembers {
                    recorded: ids(&founding.incarnations),
                    given: ids(&self.peers),
                }),
                _ => Ok(Next::Apply(entry)),
            };
        }
        // Nodes that have all been damaged at once must not start the offsets over.
        let founds = agreed.len() == self.peers.len()
            && self.peers.keys().next() == Some(&self.node)
            && !answers.values().chain([self]).any(|it| it.was_member)
            && (self.peers.len() == 1 || answers.values().all(|it| it.uptime_ms >= LISTENING_MS));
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

/// Makes this node a member: as a founder, or by asking a member to admit it.
pub struct Joiner<'a> {
    pub node: &'a LocalNode,
    pub discovery: &'a Discovery,
}

impl Joiner<'_> {
    /// Asks every address in `own.peers`, this node's own too.
    async fn ask_around(&self, own: &Introduction) -> BTreeMap<u32, Introduction> {
        let answers = own.peers.iter().map(|(&node, address)| async move {
            Some((node, self.discovery.dialer.probe(address).await?))
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    /// Resolves once the node durably belongs to a cluster.
    pub async fn found(&self) -> Result<(&Founding, &Admission), JoinError> {
        let mut reported = Vec::new();
        let admission = loop {
            if let Some(admission) = self.node.admission.get() {
                break admission;
            }
            match self.seek_admission().await? {
                Ok(admission) => break self.node.keep_admission(admission).await?,
                Err(obstacles)
                    if self.node.started.elapsed() > PATIENCE && reported != obstacles =>
                {
                    obstacles.iter().for_each(|it| tracing::warn!("{it}"));
                    reported = obstacles;
                }
                Err(_) => {}
            }
            tokio::time::sleep(PAUSE).await;
        };
        let unnamed = || JoinError::Metadata("its admission names no cluster".into());
        let founding = self.node.founding().ok_or_else(unnamed)?;
        let cluster = uuid(&founding.cluster)?;
        if self.node.store.identity().cluster.is_none() {
            let store = self.node.store.clone();
            let saving = tokio::task::spawn_blocking(move || store.set_cluster(cluster));
            saving.await.map_err(|_| StoreError::Stopped)??;
        }
        self.check_former_address(admission).await?;
        let contacts = admission.roster.iter().flat_map(|it| it.nodes.values());
        let probes =
            Vec::from_iter(contacts.map(|it| self.discovery.dialer.probe(&it.peer_address)));
        let logins = self.node.settings.logins;
        logins
            .check_members(&self.node.store, join_all(probes))
            .await?;
        Ok((founding, admission))
    }

    /// Tries once. The inner error lists what the node is waiting for.
    async fn seek_admission(&self) -> Result<Result<Admission, Vec<String>>, JoinError> {
        let apply = async |address: &str| {
            let applied = self.apply_at(address).await?;
            Ok(applied.map_err(|why| vec![format!("waiting to join the cluster: {why}")]))
        };
        let summons = self.discovery.summons.get();
        let summoner = summons.as_ref().and_then(|call| call.caller.as_ref());
        let follow = async |Contact { peer_address, .. }: &Contact| {
            let applied = self.apply_at(peer_address).await?;
            Ok(applied.map_err(|why| {
                vec![format!(
                    "the node at {peer_address} has this node in its cluster, and cannot admit it yet: {why}"
                )]
            }))
        };
        if let Some(address) = &self.node.settings.join {
            return match summoner {
                Some(member) if self.discovery.dialer.probe(address).await.is_none() => {
                    follow(member).await
                }
                _ => apply(address).await,
            };
        }
        let own = self.discovery.introduction();
        let answers = self.ask_around(&own).await;
        for answer in answers.values() {
            self.node.settings.logins.check_peer(answer)?;
        }
        if let Some(member) = summoner {
            if own.peers.len() == 1 {
                return Err(JoinError::MissedElsewhere(NodeId(own.node)));
            }
            // Members that `--peers` names come first, in case the caller is a stray node of an old cluster.
            let expects_it = |it: &Introduction| it.founding.is_some() && own.is_expected_by(it);
            if !answers.values().any(expects_it) {
                return follow(member).await;
            }
        }
        let peers = own.peers.iter();
        let silent = peers.filter(|(node, _)| !answers.contains_key(node));
        let obstacles = silent.map(|(node, address)| match *node == own.node {
            true => format!("this node does not answer at {address}, where --peers has it; check --peer-listen"),
            false => format!("waiting for node {node} at {address} to found a new cluster; if this node's cluster exists already, start this node with --join in place of --peers"),
        });
        match own.decide(&answers)? {
            Next::Wait if self.node.was_member => Ok(Err(vec![
                "this node has set a damaged folder aside, and waits for a member of its cluster; start one, and name it in --peers or --join. To go on from that damaged-* folder without any other node, create an empty file named `alone` in it, and start this node without --peers or --join. To found a new cluster instead, give every node a new, empty --data-dir".into(),
            ])),
            Next::Wait => {
                let former = answers.values().filter(|it| it.was_member).map(|it| {
                    format!("node {} belongs to a cluster that exists already; to add this node, start it with --join in place of --peers", it.node)
                });
                Ok(Err(obstacles.chain(former).collect()))
            }
            Next::Record(founding) => {
                if answers.values().all(|it| it.founding.is_none()) {
                    tracing::warn!("the data folder is empty, so node {} founds a new cluster, {}; if it should have had data, stop it, and check data.dir and that its volume is mounted", own.node, founding.cluster);
                }
                Ok(Ok(own.admission(founding)))
            }
            Next::Apply(node) => apply(&own.peers[&node]).await,
        }
    }

    /// Resolves once a peer of the same cluster has answered. After that, no other node's mistake can stop this one.
    pub async fn check_company(&self, cluster: &str) -> Result<(), JoinError> {
        if let Some(address) = &self.node.settings.join {
            return self.check_join(cluster, address).await;
        }
        loop {
            let mut own = self.discovery.introduction();
            // The address of a founder that has left may be anyone's by now.
            let members = own.roster.take().unwrap_or_default().nodes;
            own.peers.retain(|node, _| members.contains_key(node));
            if own.peers.len() <= 1 {
                return Ok(());
            }
            let answers = self.ask_around(&own).await;
            let founded = answers.iter().filter_map(|(&node, other)| {
                Some((node, other, &other.founding.as_ref()?.cluster))
            });
            let (ours, foreign): (Vec<_>, Vec<_>) =
                founded.partition(|(_, _, theirs)| *theirs == cluster);
            let is_linked =
                |&node: &u32| node != own.node && self.discovery.replication.is_up(NodeId(node));
            let has_company = members.keys().any(is_linked);
            if foreign.len() * 2 > own.peers.len() && !has_company {
                return Err(JoinError::OtherCluster {
                    ours: cluster.into(),
                    theirs: foreign[0].2.clone(),
                });
            }
            // Only the entry that this node announces, its own, must be right. The roster finds the other nodes.
            let at_own_address = ours.iter().find(|(node, ..)| *node == own.node);
            at_own_address
                .and_then(|(node, other, _)| own.misplaces(*node, other))
                .map_or(Ok(()), Err)?;
            if has_company {
                return Ok(());
            }
            tokio::time::sleep(PAUSE * 5).await;
        }
    }

    /// Warns if the node does not answer at the address that it announces, where the others will look for it.
    pub async fn check_own_address(&self) {
        let address = &self.node.settings.peer_address;
        tokio::time::sleep(PATIENCE).await;
        if self.discovery.roster.lock().nodes.len() > 1
            && self.discovery.dialer.probe(address).await.is_none()
        {
            tracing::warn!(
                "this node does not answer at {address}, where it tells the other nodes to reach it; if --peer-listen has changed, change this node's own entry in --peers, or --peer-advertise, to match"
            );
        }
    }

    /// Two processes with one folder's contents would vote as one node. So a node that has moved looks where it was.
    async fn check_former_address(&self, admission: &Admission) -> Result<(), JoinError> {
        let node = self.discovery.replication.node();
        let first = || admission.roster.as_ref()?.nodes.get(&node.0).cloned();
        let stored = node_keys::load(&self.node.store, CONTACT).await?;
        let has_moved = |it: &Contact| it.peer_address != self.node.settings.peer_address;
        let Some(former) = stored.or_else(first).filter(has_moved) else {
            return Ok(());
        };
        let answer = self.discovery.dialer.probe(&former.peer_address).await;
        let own = self.discovery.introduction();
        // The former address may be another name for this very process, which cannot have run for longer than itself.
        if answer
            .is_some_and(|it| it.incarnation == own.incarnation && it.uptime_ms > own.uptime_ms)
        {
            let address = former.peer_address;
            return Err(JoinError::Copy { node, address });
        }
        let present = Contact {
            peer_address: self.node.settings.peer_address.clone(),
            ..former
        };
        node_keys::save(&self.node.store, CONTACT, &present).await
    }

    /// A node that was once started without `--join` has founded a cluster, and would otherwise go on alone in silence.
    async fn check_join(&self, cluster: &str, address: &str) -> Result<(), JoinError> {
        let founders = self.node.founding().map(|it| it.incarnations.len());
        let replica = self.node.admission.get().map(|it| it.replica);
        let has_founded_alone = founders == Some(1) && replica == Some(1);
        while has_founded_alone && self.discovery.roster.lock().nodes.len() == 1 {
            let answer = self.discovery.dialer.probe(address).await;
            match answer.and_then(|it| it.founding) {
                Some(theirs) if theirs.cluster == cluster => break,
                Some(theirs) => {
                    let ours = cluster.into();
                    let theirs = theirs.cluster;
                    return Err(JoinError::JoinsAnother { ours, theirs });
                }
                None => tokio::time::sleep(PAUSE * 5).await,
            }
        }
        Ok(())
    }

    /// Asks the node at `address` to let this one in. The inner error says why it cannot yet.
    pub async fn apply_at(&self, address: &str) -> Result<Result<Admission, String>, JoinError> {
        let Some(mut member) = self.discovery.dialer.connect(address).await else {
            return Ok(Err(format!(
                "nothing answers at {address}; give --join the peer address of a member that is running"
            )));
        };
        let refused = |why| {
            let address = address.into();
            Err(JoinError::Refused { address, why })
        };
        if self.node.settings.logins == Logins::Unset {
            match member.introduce(IntroduceRequest::default()).await {
                Ok(answer) => Logins::Unset.check_peer(answer.get_ref())?,
                // The next call says what the address is.
                Err(status) if status.code() == Code::Unimplemented => {}
                Err(status) => return Ok(Err(obstacle(&status))),
            }
        }
        match member.admit(self.node.own_record()).await {
            Ok(admission) => Ok(Ok(admission.into_inner())),
            Err(status) => match status.code() {
                Code::FailedPrecondition => refused(status.message().into()),
                // A bit that flips in a call's name gets this answer too.
                Code::Unimplemented if self.is_other_service(address).await => {
                    refused("that is not a peer address; give a node's --peer-listen".into())
                }
                _ => Ok(Err(obstacle(&status))),
            },
        }
    }

    /// Whether an address answers, on a new connection, that it does not know the calls of a peer.
    async fn is_other_service(&self, address: &str) -> bool {
        let Some(mut member) = self.discovery.dialer.connect(address).await else {
            return false;
        };
        let answer = member.introduce(IntroduceRequest::default()).await;
        answer.is_err_and(|status| status.code() == Code::Unimplemented)
    }

    /// Has a folder that another has replaced set aside, if the cluster waits for any of its replicas. The node then
    /// starts again, and salvages those. Otherwise this resolves.
    pub async fn offer_last_copies(&self) {
        let answer = async |contact: &Contact| {
            let mut peer = self.discovery.dialer.connect(&contact.peer_address).await?;
            let call = timeout(LISTING_TIMEOUT, peer.list_awaited(self.node.own_record()));
            Some(call.await.ok()?.ok()?.into_inner().replicas)
        };
        let mut others = self.discovery.roster.lock().nodes.clone();
        others.remove(&self.discovery.replication.node().0);
        for contact in others.values() {
            let mut awaited = answer(contact).await.into_iter().flatten();
            if awaited.any(|id| self.node.store.log(ReplicaId(id)).last.is_some()) {
                self.node.store.set_aside().supersede();
                return std::future::pending().await;
            }
        }
    }
}

/// A member hangs up without a word on a caller that has no proof.
fn obstacle(status: &Status) -> String {
    match status.source() {
        Some(_) => "the member has hung up; check that this node has the same cluster.secret.file, auth.admin.password.file and tls.* settings".into(),
        None => status.message().into(),
    }
}

fn uuid(text: &str) -> Result<Uuid, JoinError> {
    text.parse()
        .map_err(|_| JoinError::Metadata(format!("{text:?} is not a UUID")))
}

#[cfg(test)]
mod tests;
