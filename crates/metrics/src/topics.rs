//! Counters by topic, for a bounded number of topics.

use std::collections::HashMap;

use parking_lot::RwLock;
use prometheus::{IntCounter, IntCounterVec};

const MAX_TOPICS: usize = 1000;
/// The label that all further topics share. No topic can have this name.
const OTHERS: &str = "(other)";

/// One topic's counters.
#[allow(missing_docs, reason = "their help texts say it")]
pub struct TopicMetrics {
    pub produced_records: IntCounter,
    pub produced_bytes: IntCounter,
    pub fetched_bytes: IntCounter,
}

/// The counters of the topics that have been used.
pub struct Topics {
    families: [IntCounterVec; 3],
    named: RwLock<HashMap<String, TopicMetrics>>,
    others: TopicMetrics,
}

impl TopicMetrics {
    fn of(families: &[IntCounterVec; 3], name: &str) -> Self {
        let [produced_records, produced_bytes, fetched_bytes] =
            families.each_ref().map(|it| it.with_label_values(&[name]));
        Self {
            produced_records,
            produced_bytes,
            fetched_bytes,
        }
    }
}

impl Topics {
    pub(crate) fn new(families: [IntCounterVec; 3]) -> Self {
        Self {
            others: TopicMetrics::of(&families, OTHERS),
            named: RwLock::default(),
            families,
        }
    }

    /// Has `count` add to a topic's counters.
    pub fn count(&self, name: &str, count: impl FnOnce(&TopicMetrics)) {
        {
            let named = self.named.read();
            let others = (named.len() >= MAX_TOPICS).then_some(&self.others);
            if let Some(known) = named.get(name).or(others) {
                return count(known);
            }
        }
        let mut named = self.named.write();
        count(match named.len() {
            ..MAX_TOPICS => named
                .entry(name.into())
                .or_insert_with(|| TopicMetrics::of(&self.families, name)),
            _ => &self.others,
        });
    }

    /// Drops the series of the topics that fail `exists`.
    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        for (name, _) in self.named.write().extract_if(|name, _| !exists(name)) {
            self.families
                .iter()
                .for_each(|it| drop(it.remove_label_values(&[&name])));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Metrics;

    use super::*;

    #[test]
    fn topics_past_the_limit_share_a_label_until_one_is_deleted() {
        let metrics = Metrics::new();
        let write = |name: &str| metrics.topics.count(name, |it| it.produced_records.inc());
        let series = || {
            let text = metrics.render();
            let lines = text.lines();
            let own = lines.filter_map(|it| it.strip_prefix("millrace_produced_records_total"));
            Vec::from_iter(own.map(str::to_owned))
        };
        (0..MAX_TOPICS + 5).for_each(|n| write(&format!("t{n}")));
        assert_eq!(series().len(), MAX_TOPICS + 1);
        metrics.topics.retain(|name| name == "t0");
        write("late");
        let expected = [
            r#"{topic="(other)"} 5"#,
            r#"{topic="late"} 1"#,
            r#"{topic="t0"} 1"#,
        ];
        assert_eq!(series(), expected);
    }
}
