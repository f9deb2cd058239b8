//! Lets a node go on from a folder that it has set aside, when no other node is there to admit it.
//!
//! The node takes the metadata from that folder, and applies a recovery and an admission. Each of the node's replicas
//! is then stranded, and `set_aside` salvages it. A salvage leaves gaps and fences producers, and the damage may yet
//! pass, so an operator has to ask for it with the label `alone`.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use millrace_record::NodeId;
use millrace_replication::{GroupRecovery, LostReplica, Member, Replication, Salvage};
use millrace_store::{Label, OldFolder, ReplicaId, Space, Store, StoreError};
use prost::Message;
use tokio::task::spawn_blocking;

use crate::JoinError;
use crate::local_node::LocalNode;
use crate::set_aside::{admission_in, unreadable_metadata};
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{AbandonNodes, Admission, Command, MetadataRefusal, NodeRecord, ReplaceNode};

/// The metadata as a folder that has been set aside holds it.
struct OldMetadata {
    admission: Admission,
    state: State,
    salvage: Salvage,
}

/// Gives the node a replica of the metadata, and returns its admission. `None` if it must wait for another node.
pub async fn admit(
    node: &LocalNode,
    replication: &Arc<Replication>,
) -> Result<Option<Admission>, JoinError> {
    let settings = &node.settings;
    if !node.was_member || settings.join.is_some() || settings.peers.len() > 1 {
        return Ok(None);
    }
    let store = node.store.clone();
    let reading = spawn_blocking(move || OldMetadata::to_go_on_from(&store));
    let mut old = match reading.await.map_err(|_| StoreError::Stopped)? {
        Ok(Some(old)) => old,
        Ok(None) => return Ok(None),
        Err(fault) if fault.is_damage() => {
            tracing::error!("this node cannot go on alone: {fault}");
            return Ok(None);
        }
        Err(error) => return Err(error.into()),
    };
    let folder = old.salvage.old.folder.clone();
    let replica = old.hand_to(node.own_record());
    let replica = replica.ok_or_else(|| unreadable_metadata(&folder))?;
    let plan = &old.state.metadata;
    let keys = old.state.export();
    let recovery = GroupRecovery(replication);
    recovery
        .store_alone(plan, replica, &old.salvage, keys)
        .await?;
    tracing::warn!(
        "this node goes on alone from what is intact in {}; its last changes to records, topics, users and grants may be missing, so check those",
        folder.display()
    );
    Ok(Some(Admission {
        roster: Some(old.state.roster()),
        replica: replica.0,
        ..old.admission
    }))
}

impl OldMetadata {
    /// The latest of any folder, if the node may go on from it. Blocks.
    fn to_go_on_from(store: &Store) -> Result<Option<Self>, StoreError> {
        let mut all = Vec::new();
        for folder in store.set_aside().folders()? {
            all.extend(Self::read(store, &folder)?);
        }
        let Some(latest) = all.into_iter().max_by_key(|it| it.state.roster().version) else {
            return Ok(None);
        };
        let folder = &latest.salvage.old.folder;
        let is_allowed = store.set_aside().has_label(folder, Label::Alone)?;
        Ok(is_allowed.then_some(latest))
    }

    /// `None` if the folder never had any. Blocks.
    fn read(store: &Store, folder: &Path) -> Result<Option<Self>, StoreError> {
        let unreadable = || unreadable_metadata(folder);
        let node_keys = OldFolder::open(store, folder, &BTreeSet::new())?;
        if !node_keys.has_index {
            return Err(unreadable());
        }
        let node = store.identity().node;
        if node_keys.node != node {
            let dir = folder.into();
            let owner = node_keys.node;
            return Err(StoreError::WrongNode { dir, owner, node });
        }
        let Some(admission) = admission_in(&node_keys) else {
            return Ok(None);
        };
        let replica = ReplicaId(admission.replica);
        let old = Arc::new(OldFolder::open(store, folder, &[replica].into())?);
        let keys = old.keys(replica, Space::State).collect();
        let mut state = match old.keys(replica, Space::Applied).next() {
            Some(_) => State::restore(&keys).map_err(|_| unreadable())?,
            None => State::founded(admission.founding.as_ref().ok_or_else(unreadable)?),
        };
        let lost = LostReplica {
            member: Member { replica, node },
            seen: Default::default(),
        };
        let Some(salvage) = Salvage::best(&[old], &[lost]) else {
            return Ok(None);
        };
        // A command that followed a lost one would give out other ids than it did, and a topic would get another's
        // records.
        for command in salvage.commands_before_loss()? {
            let kind = Command::decode(command).ok().and_then(|it| it.kind);
            let kind = kind.ok_or_else(unreadable)?;
            state.apply(kind).map_err(|_| unreadable())?;
        }
        Ok(Some(Self {
            admission,
            state,
            salvage,
        }))
    }

    /// Gives up every other node, and admits this one's new folder. Returns its replica of the metadata.
    fn hand_to(&mut self, own: NodeRecord) -> Option<ReplicaId> {
        let node = NodeId(own.id);
        let others = self.state.nodes.values().filter(|it| it.id != own.id);
        let nodes = others.map(|it| (it.id, it.incarnation.clone())).collect();
        let replace = ReplaceNode {
            node: Some(own.clone()),
            seen: Vec::new(),
        };
        for command in [
            // Even with no other node, this takes each counter past what the lost commands may have given out.
            Kind::AbandonNodes(AbandonNodes { nodes }),
            Kind::ReplaceNode(replace),
            Kind::RegisterNode(own),
        ] {
            let outcome = self.state.apply(command).ok()?;
            (outcome.refusal() == MetadataRefusal::None).then_some(())?;
        }
        self.state.metadata.replica_on(node)
    }
}
