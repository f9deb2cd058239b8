//! How a partition goes on when its replicas have lost records: where its offsets resume, and what is salvaged.

use bytes::Bytes;
use millrace_record::now_ms;
use millrace_replication::Loss;

use crate::Seal;
use crate::partition::head;
use crate::wire::{Resume, command};

/// No partition takes records faster than this for long.
const MAX_RECORDS_PER_MS: u64 = 10_000;
/// Allows for bursts, and for clocks that differ.
const MARGIN_MS: u64 = 10_000;

/// The command with which a partition goes on after a loss, so that no offset is given out twice.
///
/// Nothing that is left knows how far the offsets got, so they jump by as many as could have been given out since the
/// copy was last complete, or else since the topic was created. `seal` is the last that the copy may have missed.
pub fn resumption(loss: Loss, created_ms: Option<i64>, seal: Seal) -> Bytes {
    let resume = Resume {
        gap: gap(loss, created_ms, now_ms()),
        // Records from before the seal may follow a lost entry.
        seal: (loss != Loss::Entry).then_some(seal),
        forgotten_producers: (loss == Loss::Entry).then_some(seal.former_producers),
    };
    head(command::Kind::Resume(resume), None)
}

/// The command for a cluster below level 4. The offsets will not have kept up with the microseconds since 1970.
pub fn resumption_at_level_3() -> Bytes {
    head(command::Kind::Skip(now_ms().unsigned_abs() * 1000), None)
}

fn gap(loss: Loss, created_ms: Option<i64>, now_ms: i64) -> u64 {
    let since = |time_ms: i64| (now_ms.abs_diff(time_ms) + MARGIN_MS) * MAX_RECORDS_PER_MS;
    match (loss, created_ms) {
        (Loss::Entry, _) => since(now_ms),
        (Loss::Tail(Some(complete_ms)), _) => since(complete_ms),
        // Twice, because the lost copies may have jumped before.
        (Loss::Tail(None), Some(created_ms)) => 2 * since(created_ms),
        (Loss::Tail(None), None) => now_ms.unsigned_abs() * 1000,
    }
}
