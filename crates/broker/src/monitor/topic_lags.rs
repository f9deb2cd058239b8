//! A group's lag by topic, so that each user can be shown the part in the topics that the user may see.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;

/// A group's lag is itemised for this many topics: the topics in which the group is furthest behind.
const MAX_TOPICS: usize = 16;

/// One measurement, as nodes tell it to each other.
#[derive(Clone, PartialEq, Message)]
pub struct TopicLags {
    /// By topic. A key that ends in `*` stands for several topics that begin with the rest of the key. No topic has such
    /// a name, so only a grant on a prefix or on `*` covers it.
    #[prost(btree_map = "string, uint64", tag = "1")]
    lags: BTreeMap<String, u64>,
}

impl TopicLags {
    /// Keeps the topics with the most lag apart, and adds up the others.
    pub fn new(by_topic: BTreeMap<String, u64>) -> Self {
        let mut lags = Vec::from_iter(by_topic.into_iter().filter(|(_, lag)| *lag > 0));
        lags.sort_by_key(|&(_, lag)| Reverse(lag));
        let others = lags.split_off(lags.len().min(MAX_TOPICS));
        let others = others.into_iter().reduce(|(prefix, sum), (name, lag)| {
            let pairs = prefix.chars().zip(name.chars());
            let shared = pairs.map_while(|(ours, theirs)| (ours == theirs).then_some(ours));
            (shared.chain(['*']).collect(), sum.saturating_add(lag))
        });
        Self {
            lags: lags.into_iter().chain(others).collect(),
        }
    }

    /// A lag that may be in any topic, which is all that a node of an earlier release reports.
    pub fn anywhere(lag: u64) -> Self {
        Self::new([("*".into(), lag)].into())
    }

    pub fn total(&self) -> u64 {
        self.lags.values().copied().fold(0, u64::saturating_add)
    }
}

/// One measurement, as a history keeps it.
#[derive(Clone)]
pub struct LagSample(Box<[(Arc<str>, u64)]>);

impl LagSample {
    /// The sample shares its topics' names with `previous`.
    pub fn new(measured: TopicLags, previous: Option<&Self>) -> Self {
        let shared = |name: String| {
            let mut known = previous.into_iter().flat_map(|sample| &sample.0);
            let same = known.find(|(known, _)| **known == *name);
            same.map_or_else(|| name.into(), |(known, _)| known.clone())
        };
        let lags = measured.lags.into_iter();
        Self(lags.map(|(name, lag)| (shared(name), lag)).collect())
    }

    /// The lag in the topics that pass `is_shown`.
    pub fn total_in(&self, mut is_shown: impl FnMut(&Arc<str>) -> bool) -> u64 {
        let shown = self.0.iter().filter(|(name, _)| is_shown(name));
        shown.map(|(_, lag)| *lag).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topics_beyond_the_limit_count_only_for_those_who_see_all_of_them() {
        let emails = (1..=40).map(|lag| (format!("email.{lag}"), lag));
        let with_secret = |lag| {
            let secret = [("secret.pay".to_owned(), lag)];
            TopicLags::new(emails.clone().chain(secret).collect())
        };
        let in_emails =
            |lags| LagSample::new(lags, None).total_in(|name| name.starts_with("email."));
        assert_eq!(with_secret(1000).lags.len(), MAX_TOPICS + 1);
        assert_eq!(with_secret(1000).total(), 1820);
        assert_eq!(in_emails(with_secret(1000)), 820);
        assert_eq!(with_secret(1).total(), 821);
        assert_eq!(in_emails(with_secret(1)), (25..=40).sum::<u64>());
    }
}
