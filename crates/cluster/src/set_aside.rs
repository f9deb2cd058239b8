//! What a node does with the folders that its earlier incarnations have set aside. It salvages the replicas that have no
//! other copy, and deletes a folder only once the cluster is known to have all that the folder had.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_replication::{GroupPlan, Salvage, Severity};
use millrace_store::{Label, OldFolder, Store, StoreError};
use prost::Message;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Cluster;
use crate::machine::Metadata;
use crate::recovery::{Resume, resumption};
use crate::state::{COUNTERS_KEY, JUMP};
use crate::wire::Counters;

const PAUSE: Duration = Duration::from_millis(200);
/// The pause after a failure of the disk, and between looks at the folders that are kept.
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// The name under which the status tells of these folders.
const PROBLEM: &str = "set aside";

pub struct SetAside<'a> {
    pub cluster: &'a Cluster,
    pub metadata: &'a Metadata,
    pub resume: Resume,
}

impl SetAside<'_> {
    /// Resolves once no such folder is left.
    pub async fn settle(&self) {
        let (cluster, health) = (self.cluster, self.cluster.replication.health());
        if !cluster.was_member {
            return;
        }
        while cluster.current().await.is_err() || !cluster.is_member_in(&self.metadata.state.read())
        {
            sleep(PAUSE).await;
        }
        while let Err(error) = self.salvage().await {
            let text = format!("cannot salvage from the data that it has set aside: {error}");
            health.raise(PROBLEM, Severity::Outage, text);
            sleep(LONG_PAUSE).await;
        }
        health.clear(PROBLEM);
        cluster.replication.expect_salvage(false);
        while !self.own_moving_plans().is_empty() || cluster.current().await.is_err() {
            sleep(PAUSE).await;
        }
        if let Err(error) = self.discard().await {
            tracing::warn!("{error}");
        }
        while let Some(folder) = self.folders().await.unwrap_or_default().first() {
            let text = format!(
                "keeps {}, which may be the last copy of some records; delete it once you have looked at the topics, and want nothing from it",
                folder.display()
            );
            health.raise(PROBLEM, Severity::Warning, text);
            sleep(LONG_PAUSE).await;
        }
        health.clear(PROBLEM);
    }

    fn own_moving_plans(&self) -> Vec<GroupPlan> {
        let (state, node) = (self.metadata.state.read(), self.cluster.replication.node());
        let plans = state.moving.iter().filter_map(|&id| state.plan(id));
        let own = plans.filter(|plan| plan.replica_on(node).is_some());
        own.cloned().collect()
    }

    /// Refills each of this node's stranded replicas, if a folder has anything of it.
    async fn salvage(&self) -> io::Result<()> {
        let replication = &self.cluster.replication;
        let stranded = loop {
            let mut plans = self.own_moving_plans();
            plans.retain(|it| it.is_stranded() && replication.is_stranded(it.id) != Some(false));
            if plans
                .iter()
                .all(|it| replication.is_stranded(it.id).is_some())
            {
                break plans;
            }
            sleep(PAUSE).await;
        };
        if stranded.is_empty() {
            return Ok(());
        }
        self.keep_all().await?;
        let folders = self.read(&stranded).await?;
        for plan in stranded {
            let Some(salvage) = Salvage::best(&folders, plan.lost()) else {
                continue;
            };
            let folder = salvage.old.folder.display().to_string();
            let name = self.metadata.state.read().name_of(plan.id);
            let resume = |loss| resumption(&self.metadata.state.read(), plan.id, loss, self.resume);
            if replication.salvage(plan.id, salvage, resume).await? {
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
            for folder in store.set_aside()? {
                match store.old_folder(&folder, &lost) {
                    Ok(it) if it.cluster == store.identity().cluster => all.push(it.into()),
                    Err(error) if !error.is_damage() => return Err(error),
                    _ => {}
                }
            }
            Ok(all)
        })
        .await
    }

    async fn keep_all(&self) -> Result<(), StoreError> {
        self.blocking(|store| {
            let folders = store.set_aside()?;
            folders
                .iter()
                .try_for_each(|it| store.label(it, Label::LastCopy))
        })
        .await
    }

    async fn discard(&self) -> Result<(), StoreError> {
        let roster = self.metadata.state.read().roster();
        let is_damaged = |&node: &u32| self.cluster.replication.is_damaged(NodeId(node));
        // A refill passes over the batches that its source cannot read, and a folder here may have those intact.
        if roster.nodes.keys().any(is_damaged) {
            return self.keep_all().await;
        }
        let recoveries = roster.recoveries();
        self.blocking(move |store| {
            for folder in store.set_aside()? {
                if is_redundant(store, &folder, recoveries)? {
                    store.discard(&folder)?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn folders(&self) -> Result<Vec<PathBuf>, StoreError> {
        self.blocking(Store::set_aside).await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.cluster.store.clone();
        let done = spawn_blocking(move || work(&store)).await;
        done.map_err(|_| StoreError::Stopped)?
    }
}

/// Whether a refilled node's cluster, which has had this many `recoveries`, has all that a folder had.
///
/// A Raft group loses commits only in a recovery, or in a salvage that labels the folder.
fn is_redundant(store: &Store, folder: &Path, recoveries: u64) -> Result<bool, StoreError> {
    let (cluster, counters) = match store.recall(folder, COUNTERS_KEY) {
        Err(error) if error.is_damage() => Default::default(),
        recalled => recalled?,
    };
    let counters = Counters::decode(counters.unwrap_or_default()).unwrap_or_default();
    Ok(counters.roster_version / u64::from(JUMP) == recoveries
        && cluster.is_none_or(|it| Some(it) == store.identity().cluster)
        && !store.has_label(folder, Label::LastCopy)?)
}
