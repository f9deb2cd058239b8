//! Finds the entries that a request names more than once.

use std::collections::HashSet;
use std::hash::Hash;

use kafka_protocol::ResponseError::InvalidRequest;

use crate::codes::Refused;

pub fn named_twice() -> Refused {
    Refused::new(InvalidRequest, "the request names this twice; name it once")
}

/// The keys that occur more than once.
pub fn repeated<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> HashSet<K> {
    let mut seen = HashSet::new();
    let repeats = keys.into_iter().filter_map(|key| seen.replace(key));
    repeats.collect()
}
