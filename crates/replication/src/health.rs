//! What only a node itself knows of its health. Heartbeats carry it to the others, so every node's status shows it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;
use parking_lot::Mutex;

pub use crate::wire::{HealthReport, Severity};
use crate::wire::{OwnProblem, ReplicaProblem};
use crate::{Replication, next_tick};

/// How often a node looks for replicas that have stopped or lost something.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// The most replicas that one report names.
const MAX_REPLICA_PROBLEMS: usize = 200;

/// This node's report on itself.
#[derive(Default)]
pub struct Health(Mutex<Arc<HealthReport>>);

impl Health {
    /// Reports a problem of this node until it is [cleared](Self::clear), in place of any other with this `name`.
    ///
    /// The status shows `text` after the words "node N", so it reads like "has a full disk; free some space".
    pub fn raise(&self, name: &'static str, severity: Severity, text: impl Into<String>) {
        let problem = OwnProblem {
            severity: severity.into(),
            text: text.into(),
        };
        self.change(|report| drop(report.problems.insert(name.into(), problem)));
    }

    /// Takes back the problem with this `name`, if there is one.
    pub fn clear(&self, name: &'static str) {
        self.change(|report| drop(report.problems.remove(name)));
    }

    /// Tells of the settings that must be the same on every node, by name: the values, and the fingerprints of secrets.
    pub fn declare<'a>(
        &self,
        values: impl IntoIterator<Item = (&'a str, String)>,
        secrets: impl IntoIterator<Item = (&'a str, u16)>,
    ) {
        let values = values.into_iter().map(|(name, value)| (name.into(), value));
        let secrets = secrets
            .into_iter()
            .map(|(name, it)| (name.into(), it.into()));
        self.change(|report| {
            (report.settings, report.fingerprints) = (values.collect(), secrets.collect());
        });
    }

    /// The report as it stands. It is the same `Arc` for as long as nothing changes.
    pub(crate) fn report(&self) -> Arc<HealthReport> {
        self.0.lock().clone()
    }

    fn change(&self, change: impl FnOnce(&mut HealthReport)) {
        let mut current = self.0.lock();
        let mut changed = HealthReport::clone(&current);
        change(&mut changed);
        if changed != **current {
            *current = Arc::new(changed);
        }
    }
}

impl Replication {
    /// Where any part of this node reports a problem.
    pub fn health(&self) -> &Health {
        &self.peers.health
    }

    /// What this node and each peer that is up say of themselves.
    pub fn health_reports(&self) -> BTreeMap<NodeId, Arc<HealthReport>> {
        self.survey_replicas();
        let links = self.peers.links.borrow().clone();
        let up = links.into_iter().filter(|(node, _)| self.is_up(*node));
        up.map(|(node, link)| (node, link.health.lock().clone()))
            .chain([(self.node(), self.health().report())])
            .collect()
    }

    /// The peers that a node has no connection to, as of its last heartbeat.
    pub fn unreached_by(&self, node: NodeId) -> Vec<NodeId> {
        let link = self.peers.link(node).filter(|_| self.is_up(node));
        link.map_or_else(Vec::new, |link| link.unreached.lock().clone())
    }

    pub(crate) async fn keep_surveying(self: Arc<Self>) -> Infallible {
        loop {
            next_tick(SURVEY_INTERVAL).await;
            self.survey_replicas();
        }
    }

    fn survey_replicas(&self) {
        let problem = |group| {
            let (text, is_loss) = match self.failure(group) {
                Some(failure) => (failure, false),
                None => (self.loss(group)?, true),
            };
            Some((group.0, ReplicaProblem { text, is_loss }))
        };
        let mut problems =
            BTreeMap::from_iter(self.suspect_groups().into_iter().filter_map(problem));
        while problems.len() > MAX_REPLICA_PROBLEMS {
            problems.pop_last();
        }
        self.health().change(|report| report.replicas = problems);
    }
}
