//! What only a node itself knows of its health. Heartbeats carry it to the others, so every node's status shows it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::wire::OwnProblem;
pub use crate::wire::{HealthReport, Severity};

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
        let secrets = secrets.into_iter();
        let secrets = secrets.map(|(name, it)| (name.into(), it.into()));
        self.change(|report| {
            (report.settings, report.fingerprints) = (values.collect(), secrets.collect());
        });
    }

    /// The report as it stands. It is the same `Arc` for as long as nothing changes.
    pub(crate) fn report(&self) -> Arc<HealthReport> {
        self.0.lock().clone()
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut HealthReport)) {
        let mut current = self.0.lock();
        let mut changed = HealthReport::clone(&current);
        change(&mut changed);
        if changed != **current {
            *current = Arc::new(changed);
        }
    }
}
