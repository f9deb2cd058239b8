//! Keeps the terms of a partition's name and number rising, when the partition is removed and another takes its place.
//!
//! A term is Kafka's leader epoch, and Kafka's clients ignore metadata with a lower epoch than they have seen.

use millrace_replication::GroupPlan;

use crate::{Feature, MetadataClient};

/// The elections that a partition may yet hold before its replicas are gone.
const LATE_TERMS: u64 = 100;
/// The terms that a partition may have had, recoveries included, if no leader says which it has.
const UNKNOWN_TERMS: u64 = 100_000;
/// Half of the epochs that Kafka's protocol can name are left for the partitions that follow.
const MAX_LAST_TERM: u64 = 1 << 30;

/// A term that these partitions will not pass if they are removed now. Below level 4 none is recorded.
pub fn last_term(metadata: &MetadataClient, plans: &[GroupPlan]) -> Option<u64> {
    let replication = &metadata.replication;
    let terms = plans.iter().map(|plan| match replication.leader(plan.id) {
        Some(leader) => leader.term + LATE_TERMS,
        None => plan.base_term + UNKNOWN_TERMS,
    });
    let last = terms.max().filter(|_| metadata.supports(Feature::Level4))?;
    Some(last.min(MAX_LAST_TERM))
}
