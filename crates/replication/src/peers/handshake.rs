//! What two nodes check before they exchange anything.

use bytes::Bytes;
use millrace_record::NodeId;
use uuid::Uuid;

use super::Peers;
use super::link::Link;
use crate::Peer;
use crate::wire::{Hello, Versions};

/// The versions of the peer protocol that this release speaks.
pub const VERSIONS: Versions = Versions { min: 1, max: 2 };

fn bytes(id: Uuid) -> Bytes {
    Bytes::copy_from_slice(id.as_bytes())
}

impl Peers {
    pub(crate) fn hello(&self, cluster: Uuid, to: &Peer, heartbeats: bool) -> Hello {
        Hello {
            versions: Some(VERSIONS),
            cluster: bytes(cluster),
            from_node: self.node.0,
            from_incarnation: bytes(self.store.identity().incarnation),
            to_node: to.node.0,
            to_incarnation: bytes(to.incarnation),
            heartbeats,
            is_for_relay: false,
            remembered: self.witness.point_of(to),
        }
    }

    /// Whether `hello` shows that this node's folder has gone back to an earlier state. The node then starts again.
    pub(crate) fn is_found_out_by(&self, hello: &Hello) -> bool {
        let sender = NodeId(hello.from_node);
        let incarnation = self.store.identity().incarnation;
        hello.to_incarnation == bytes(incarnation)
            && !self.witness.answer_for(sender, hello.remembered)
    }

    /// Why this node, a member of `cluster`, must not talk to the sender of `hello`.
    pub(crate) fn objection(
        &self,
        cluster: Uuid,
        sender: Option<&Link>,
        hello: &Hello,
    ) -> Option<String> {
        let node = self.node;
        let theirs = hello.versions.unwrap_or_default();
        Some(if theirs.min > VERSIONS.max || theirs.max < VERSIONS.min {
            let ours = VERSIONS.min..=VERSIONS.max;
            let theirs = theirs.min..=theirs.max;
            format!(
                "it speaks peer protocol versions {ours:?}, not {theirs:?}; upgrade the older node"
            )
        } else if hello.cluster != bytes(cluster) {
            format!("it belongs to another cluster, {cluster}; check --peers and --data-dir")
        } else if hello.to_node != node.0 {
            format!("node {node} answers at that address; check --peers")
        } else if hello.to_incarnation != bytes(self.store.identity().incarnation)
            || sender.is_some_and(|link| bytes(link.peer.incarnation) != hello.from_incarnation)
        {
            "one of the two has a new data folder, which passes once the other has heard that the cluster has admitted it".into()
        } else {
            return None;
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millrace_store::{OsFileSystem, Store};

    use super::*;
    use crate::Replication;

    #[tokio::test]
    async fn only_a_known_peer_of_the_same_cluster_and_version_is_welcome() {
        let dir = tempfile::tempdir().unwrap();
        let fs = Arc::new(OsFileSystem);
        let store = Store::open(fs, dir.path(), NodeId(1), Default::default()).unwrap();
        let (cluster, sender, stranger) = (Uuid::new_v4(), Uuid::new_v4(), bytes(Uuid::new_v4()));
        let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = silent.local_addr().unwrap().to_string();
        let replication =
            Replication::new(store.clone(), Default::default(), Default::default()).unwrap();
        let peer = Peer {
            node: NodeId(2),
            incarnation: sender,
            address,
        };
        replication.join(cluster, vec![peer]);
        let good = Hello {
            versions: Some(Versions { min: 1, max: 9 }),
            cluster: bytes(cluster),
            from_node: 2,
            from_incarnation: bytes(sender),
            to_node: 1,
            to_incarnation: bytes(store.identity().incarnation),
            ..Hello::default()
        };
        let link = replication.peers.link(NodeId(2));
        let objection =
            |hello: &Hello| replication.peers.objection(cluster, link.as_deref(), hello);
        assert_eq!(objection(&good), None);
        let refuses = |words: &str, spoil: &dyn Fn(&mut Hello)| {
            let mut hello = good.clone();
            spoil(&mut hello);
            assert!(objection(&hello).unwrap().contains(words), "{words}");
        };
        let later = Versions { min: 3, max: 4 };
        refuses("upgrade", &|it| it.versions = Some(later));
        refuses("another cluster", &|it| it.cluster = stranger.clone());
        refuses("node 1 answers", &|it| it.to_node = 3);
        refuses("data folder", &|it| it.from_incarnation = stranger.clone());
        refuses("data folder", &|it| it.to_incarnation = stranger.clone());
        replication.stop().await;
    }
}
