//! Keeps a Raft log short: by size, by age, and when the store wants a file back. Purging frees no records, because
//! their index points into the journal.

use std::time::{Duration, Instant};

use millrace_store::FRAME_HEADER_BYTES;
use openraft::LogIdOptionExt;

use super::look::{Look, TICK};
use crate::raft::Metrics;

/// Entries kept, if they are smaller than the bytes kept. A log is trimmed when it has grown to twice either.
const KEPT_ENTRIES: u64 = 4096;
/// A leader holds entries for a live follower until its log is this many times what is kept.
const MAX_HOLD: u64 = 8;
/// Entries go between one and two of these after they are applied, so that quiet groups pin no journal files.
const AGE: Duration = Duration::from_secs(60);
/// A log of this size holds an empty entry or two, and nothing that has to be erased.
const EMPTY_ENTRIES_BYTES: u64 = 2 * FRAME_HEADER_BYTES as u64;

#[derive(Default)]
pub struct Trimming {
    /// An index, and a time by which it had been applied.
    mark: Option<(u64, Instant)>,
    too_old: Option<u64>,
    /// The last purge that openraft was asked for.
    asked: Option<u64>,
}

impl Trimming {
    /// Returns when to look again.
    pub async fn look(&mut self, look: &Look<'_>) -> Option<Instant> {
        let replica = look.replica;
        let metrics = &look.metrics;
        let now = look.now;
        let store = &replica.peers.store;
        let kept_bytes = replica.peers.settings.log_bytes;
        let applied = metrics.last_applied.index()?;
        let log = store.log(replica.id);
        let purged = log.purged.map(|it| it.index);
        let unwanted = replica.unwanted.lock().filter(|&it| Some(it) > purged);
        if let Some((index, _)) = self.mark.take_if(|(_, at)| now >= *at + AGE) {
            self.too_old = Some(index);
        }
        if let (None, Some(matched)) = (&look.raft, &metrics.replication) {
            // A woken leader would send these again, to find out what its followers have.
            let everywhere = matched.values().map(|last| last.index()).min();
            self.too_old = self.too_old.max(everywhere.flatten().min(Some(applied)));
        }
        // A follower that has missed only an election would need a snapshot without the leader's empty entry.
        let can_stay = log.bytes <= EMPTY_ENTRIES_BYTES && unwanted.is_none();
        if self.too_old < Some(applied) && !can_stay {
            self.mark.get_or_insert((applied, now));
        }

        let exceeds = |times: u64| {
            log.entries > KEPT_ENTRIES * times || log.bytes > kept_bytes.saturating_mul(times)
        };
        let too_many = exceeds(2)
            .then(|| store.purge_point(replica.id, KEPT_ENTRIES, kept_bytes))
            .flatten();
        // This is also what lets a replica that is fetching a snapshot's records finish from the log.
        let is_waited_for = |follower| {
            let node = metrics.membership_config.get_node(follower);
            node.is_some_and(|&node| replica.peers.is_up(node) && !replica.peers.is_full(node))
        };
        let followers = metrics.replication.iter().flatten();
        let followers = followers.filter(|(id, _)| !exceeds(MAX_HOLD) && is_waited_for(*id));
        let match_indexes = followers.map(|(_, it)| it.index());
        let limit = match_indexes.fold(Some(applied), Ord::min);
        let Some(target) = self.target(purged, too_many, unwanted, limit) else {
            return self.mark.map(|(_, at)| at + AGE);
        };

        let Some(raft) = &look.raft else {
            store.purge(replica.id, target);
            return self.mark.map(|(_, at)| at + AGE);
        };
        // openraft purges only what a snapshot covers.
        let wait = raft.wait(Some(TICK));
        if metrics.snapshot.index() < Some(target) {
            drop(raft.trigger().snapshot().await);
            let is_covered = |it: &Metrics| it.snapshot.index() >= Some(target);
            drop(wait.metrics(is_covered, "").await);
        }
        drop(raft.trigger().purge_log(target).await);
        self.asked = self.asked.max(Some(target));
        replica.engine.note_purge(target);
        // Looking again at once would find the purge unfinished, and ask for it again.
        let is_purged = |it: &Metrics| it.purged.index() >= Some(target);
        drop(wait.metrics(is_purged, "").await);
        Some(now + TICK)
    }

    /// How far to purge next. `limit` is what has been applied, and what the followers that are waited for have.
    fn target(
        &self,
        purged: Option<u64>,
        too_many: Option<u64>,
        unwanted: Option<u64>,
        limit: Option<u64>,
    ) -> Option<u64> {
        // openraft puts a purge off while a stream needs the entries, and ignores the same request made again. If it stops
        // leading meanwhile, or the follower leaves, only a request for more makes it go on.
        let put_off = self.asked.filter(|&asked| Some(asked) > purged);
        let more = put_off.map(|asked| asked + 1);
        let wanted = too_many.max(more).max(self.too_old).max(unwanted);
        // A follower that never gets there must not keep whole files for the sake of a few entries in each.
        let target = wanted.min(limit).max(self.too_old.min(unwanted));
        target.filter(|&target| Some(target) > purged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_purge_that_was_put_off_is_asked_for_with_one_more_entry_once_there_is_one() {
        let trimming = Trimming {
            asked: Some(7),
            ..Trimming::default()
        };
        let target = |purged, limit| trimming.target(Some(purged), None, Some(7), Some(limit));
        let targets = [target(3, 7), target(3, 20), target(7, 20)];
        assert_eq!(targets, [Some(7), Some(8), None]);
    }
}
