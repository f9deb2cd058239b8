//! What a node does with the folders that its earlier incarnations have set aside. The node salvages the replicas with
//! no other copy, and deletes a folder once the cluster is known to have all that can be read from it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::{GroupId, GroupPlan, GroupRecovery, Salvage, Severity, StateMachine};
use millrace_store::{Label, OldFolder, ReplicaId, Space, Store, StoreError};
use prost::Message;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Freshness::Current;
use crate::node_keys::ADMISSION;
use crate::recovery::{Resume, resumption};
use crate::state::{COUNTERS_KEY, JUMP, State};
use crate::wire::{Admission, Counters};
use crate::{Catalog, MetadataClient};

const PAUSE: Duration = Duration::from_millis(200);
/// The pause after a failure of the disk, and between looks at the folders that are kept.
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// The name under which the status tells of these folders.
const PROBLEM: &str = "set aside";

pub struct OldFolders<'a> {
    pub metadata: &'a MetadataClient,
    pub catalog: &'a Catalog,
    pub resume: Resume,
}

impl OldFolders<'_> {
    /// Resolves once no such folder is left.
    pub async fn settle(&self) {
        let metadata = self.metadata;
        let health = self.metadata.replication.peers().health();
        if !metadata.node.was_member {
            return;
        }
        while metadata.catalog(Current).await.is_err()
            || !metadata.node.is_member_in(&self.catalog.state.read())
        {
            sleep(PAUSE).await;
        }
        while let Err(error) = self.salvage().await {
            let text = format!("cannot salvage from the data that it has set aside: {error}");
            health.raise(PROBLEM, Severity::Outage, text);
            sleep(LONG_PAUSE).await;
        }
        health.clear(PROBLEM);
        GroupRecovery(&metadata.replication).expect_salvage(false);
        while !self.own_moving_plans().is_empty() || metadata.catalog(Current).await.is_err() {
            sleep(PAUSE).await;
        }
        let redundant = loop {
            match self.redundant_folders().await {
                Ok(folders) => break folders,
                Err(error) => {
                    let text =
                        format!("cannot look through the data that it has set aside: {error}");
                    health.raise(PROBLEM, Severity::Warning, text);
                    sleep(LONG_PAUSE).await;
                }
            }
        };
        while let Some(text) = self.discard(&redundant).await.transpose() {
            let text = text.unwrap_or_else(|error| {
                format!("cannot delete the data that it has set aside: {error}")
            });
            health.raise(PROBLEM, Severity::Warning, text);
            sleep(LONG_PAUSE).await;
        }
        health.clear(PROBLEM);
    }

    fn own_moving_plans(&self) -> Vec<GroupPlan> {
        let state = self.catalog.state.read();
        let node = self.metadata.replication.node();
        let plans = state.moving.iter().filter_map(|&id| state.plan(id));
        let own = plans.filter(|plan| plan.replica_on(node).is_some());
        own.cloned().collect()
    }

    /// Refills each of this node's stranded replicas, if a folder has anything of it.
    async fn salvage(&self) -> io::Result<()> {
        let replication = &self.metadata.replication;
        let recovery = GroupRecovery(replication);
        let stranded = loop {
            let mut plans = self.own_moving_plans();
            plans.retain(|it| it.is_stranded() && recovery.is_stranded(it.id) != Some(false));
            if plans.iter().all(|it| recovery.is_stranded(it.id).is_some()) {
                break plans;
            }
            sleep(PAUSE).await;
        };
        if stranded.is_empty() {
            return Ok(());
        }
        let now_ms = loop {
            match replication.clock().stamp() {
                Ok(now_ms) => break now_ms,
                Err(_) => sleep(PAUSE).await,
            }
        };
        let folders = self.read(&stranded).await?;
        for folder in self.folders().await? {
            let has_index = folders.iter().any(|it| it.folder == folder && it.has_index);
            self.blocking(move |store| match has_index {
                true => store.set_aside().label_salvaged(&folder, now_ms),
                false => store.set_aside().label(&folder, Label::LastCopy),
            })
            .await?;
        }
        for plan in stranded {
            let Some(salvage) = Salvage::best(&folders, plan.lost()) else {
                continue;
            };
            let folder = salvage.old.folder.display().to_string();
            let name = self.catalog.state.read().name_of(plan.id);
            let resume = |loss| resumption(&self.catalog.state.read(), plan.id, loss, self.resume);
            if recovery.salvage(plan.id, salvage, resume).await? {
                tracing::info!("a replica of {name} has been salvaged whole from {folder}");
            } else {
                tracing::warn!(
                    "what was intact of a replica of {name} has been salvaged from {folder}; it may lack records"
                );
            }
        }
        Ok(())
    }

    /// What each folder of this cluster holds of the replicas that `plans` have lost.
    async fn read(&self, plans: &[GroupPlan]) -> Result<Vec<Arc<OldFolder>>, StoreError> {
        let lost = plans.iter().flat_map(GroupPlan::lost);
        let lost = BTreeSet::from_iter(lost.map(|it| it.member.replica));
        self.blocking(move |store| {
            let mut all = Vec::new();
            for folder in store.set_aside().folders()? {
                match OldFolder::open(store, &folder, &lost) {
                    Ok(it) if it.cluster == store.identity().cluster => all.push(it.into()),
                    Err(error) if !error.is_damage() => return Err(error),
                    _ => {}
                }
            }
            Ok(all)
        })
        .await
    }

    /// The folders from which the cluster needs nothing, once they have given what the refill had to pass over.
    async fn redundant_folders(&self) -> Result<Vec<PathBuf>, StoreError> {
        let recoveries = self.catalog.state.read().roster().recoveries();
        let mut redundant = Vec::new();
        for folder in self.folders().await? {
            let has_no_more = self.fill_holes(&folder).await?;
            let judging = self.blocking(move |store| {
                if !has_no_more {
                    store.set_aside().label(&folder, Label::LastCopy)?;
                }
                Ok(is_redundant(store, &folder, recoveries)?.then_some(folder))
            });
            redundant.extend(judging.await?);
        }
        Ok(redundant)
    }

    /// A refill passes over the batches that no peer can read, and a folder may have those intact. Returns whether the
    /// folder has nothing more to give.
    async fn fill_holes(&self, folder: &Path) -> Result<bool, StoreError> {
        let groups = Vec::from_iter(self.catalog.state.read().groups.keys().copied());
        let mut has_no_more = true;
        for group in groups {
            let Some(machine) = self.own_machine(group).await else {
                continue;
            };
            if !machine.has_holes().await? {
                continue;
            }
            let folder = folder.to_owned();
            let finding = self.blocking(move |store| former_replica(store, &folder, group));
            has_no_more &= match finding.await {
                Ok(Some((old, lost))) => {
                    let has_index = old.has_index;
                    machine.fill_holes(old.into(), lost).await? && has_index
                }
                Ok(None) => true,
                Err(error) if error.is_damage() => false,
                Err(error) => return Err(error),
            };
        }
        Ok(has_no_more)
    }

    /// The state machine of this node's replica of a Raft group, once that is open. `None` if the node has no replica.
    async fn own_machine(&self, group: GroupId) -> Option<Arc<dyn StateMachine>> {
        let replication = &self.metadata.replication;
        loop {
            let node = replication.node();
            self.catalog.state.read().plan(group)?.replica_on(node)?;
            match replication.replicas().any_machine(group) {
                Some(machine) => return Some(machine),
                None => sleep(PAUSE).await,
            }
        }
    }

    /// Deletes those of the `redundant` folders whose stay is over. Returns what to say of a folder that is left.
    async fn discard(&self, redundant: &[PathBuf]) -> Result<Option<String>, StoreError> {
        let mut news = None;
        for folder in self.folders().await? {
            let name = folder.display().to_string();
            if !redundant.contains(&folder) {
                news = Some(format!(
                    "keeps {name}, which may be the last copy of some records; delete it once you have looked at the topics, and want nothing from it"
                ));
                continue;
            }
            let clock = self.metadata.replication.clock().clone();
            let ago = move |age| clock.ago(age);
            let deleting = self.blocking(move |store| {
                let set_aside = store.set_aside();
                match set_aside.stay_left(&folder, ago)? {
                    Duration::ZERO => set_aside.discard(&folder).and(Ok(None)),
                    left => Ok(Some(left.as_secs().div_ceil(3600))),
                }
            });
            news = news.or(deleting.await?.map(|hours| {
                format!("has salvaged all that it can read of {name}, and deletes it within {hours} h; move it elsewhere to keep it")
            }));
        }
        Ok(news)
    }

    async fn folders(&self) -> Result<Vec<PathBuf>, StoreError> {
        self.blocking(|store| store.set_aside().folders()).await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.metadata.node.store.clone();
        let done = spawn_blocking(move || work(&store)).await;
        done.map_err(|_| StoreError::Stopped)?
    }
}

/// The replica of a Raft group that a folder of this cluster had, by the folder's own copy of the metadata. Blocks.
fn former_replica(
    store: &Store,
    folder: &Path,
    group: GroupId,
) -> Result<Option<(OldFolder, ReplicaId)>, StoreError> {
    let unreadable = || unreadable_metadata(folder);
    let read = |replica| OldFolder::open(store, folder, &[replica].into());
    let node = OldFolder::open(store, folder, &BTreeSet::new())?;
    if node.cluster != store.identity().cluster {
        return Ok(None);
    }
    let metadata = ReplicaId(admission_in(&node).ok_or_else(unreadable)?.replica);
    let keys = read(metadata)?.keys(metadata, Space::State).collect();
    let state = State::restore(&keys).map_err(|_| unreadable())?;
    let plan = state.plan(group);
    let replica = plan.and_then(|it| it.replica_on(store.identity().node));
    replica.map(|it| Ok((read(it)?, it))).transpose()
}

/// How the node that had a folder became a member, if it did.
pub fn admission_in(old: &OldFolder) -> Option<Admission> {
    let mut keys = old.keys(ReplicaId::NODE, Space::State);
    Admission::decode(keys.find(|(key, _)| key == ADMISSION)?.1).ok()
}

pub fn unreadable_metadata(folder: &Path) -> StoreError {
    StoreError::Damaged {
        path: folder.into(),
        what: "its metadata cannot be read".into(),
    }
}

/// Whether a refilled node's cluster, which has had this many `recoveries`, has all that a folder had.
///
/// A Raft group loses commits only in a recovery, or in a salvage that labels the folder.
fn is_redundant(store: &Store, folder: &Path, recoveries: u64) -> Result<bool, StoreError> {
    let (cluster, counters) = match OldFolder::recall(store, folder, COUNTERS_KEY) {
        Err(error) if error.is_damage() => Default::default(),
        recalled => recalled?,
    };
    let counters = Counters::decode(counters.unwrap_or_default()).unwrap_or_default();
    Ok(counters.roster_version / u64::from(JUMP) == recoveries
        && cluster.is_none_or(|it| Some(it) == store.identity().cluster)
        && !store.set_aside().has_label(folder, Label::LastCopy)?)
}
