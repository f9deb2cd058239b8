//! A request's entries: which are named more than once, and working on many at a time.

use std::collections::HashSet;
use std::hash::Hash;

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError::InvalidRequest;

use crate::codes::Refused;

const CONCURRENT_ENTRIES: usize = 64;

/// Does the work for a request's entries, several at a time, and returns the results in order.
pub async fn for_all<F: Future>(entries: impl Iterator<Item = F>) -> Vec<F::Output> {
    let works = stream::iter(Vec::from_iter(entries));
    works.buffered(CONCURRENT_ENTRIES).collect().await
}

pub fn named_twice() -> Refused {
    Refused::new(InvalidRequest, "the request names this twice; name it once")
}

/// The keys that occur more than once.
pub fn repeated<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> HashSet<K> {
    let mut seen = HashSet::new();
    let repeats = keys.into_iter().filter_map(|key| seen.replace(key));
    repeats.collect()
}
