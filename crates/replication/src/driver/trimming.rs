//! Keeps a Raft log short, by size, by age, and when the store wants a file back. That frees no records: their index points into the journal.

use std::time::{Duration, Instant};

use openraft::LogIdOptionExt;

use super::{Look, TICK};

/// Entries kept, if they are smaller than the bytes kept. A log is trimmed when it has grown to twice either.
const KEPT_ENTRIES: u64 = 4096;
/// A leader holds entries for a live follower until its log is this many times what is kept.
const MAX_HOLD: u64 = 8;
/// Entries go between one and two of these after they are applied, so that quiet groups pin no journal files.
const AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Trimming {
    /// An index, and a time by which it had been applied.
    mark: Option<(u64, Instant)>,
    too_old: Option<u64>,
}

impl Trimming {
    /// Returns when to look again.
    pub async fn look(&mut self, look: &Look<'_>) -> Option<Instant> {
        let Look {
            replica,
            metrics,
            now,
            ..
        } = look;
        let (store, kept_bytes) = (&replica.peers.store, replica.peers.settings.log_bytes);
        let (applied, log) = (metrics.last_applied.index()?, store.log(replica.id));
        if let Some((index, _)) = self.mark.take_if(|(_, at)| *now >= *at + AGE) {
            self.too_old = Some(index);
        }
        if let (None, Some(matched)) = (&look.raft, &metrics.replication) {
            // A woken leader would send these again, to find out what its followers have.
            let everywhere = matched.values().map(|last| last.index()).min();
            self.too_old = self.too_old.max(everywhere.flatten());
        }
        if self.too_old < Some(applied) {
            self.mark.get_or_insert((applied, *now));
        }

        let exceeds = |times: u64| {
            log.entries > KEPT_ENTRIES * times || log.bytes > kept_bytes.saturating_mul(times)
        };
        let too_many = exceeds(2)
            .then(|| store.purge_point(replica.id, KEPT_ENTRIES, kept_bytes))
            .flatten();
        let mut target = too_many
            .max(self.too_old)
            .max(*replica.unwanted.borrow())
            .min(Some(applied));
        if !exceeds(MAX_HOLD) {
            // This is also what lets a replica that is fetching a snapshot's records finish from the log.
            for (follower, matched) in metrics.replication.iter().flatten() {
                if metrics
                    .membership_config
                    .get_node(follower)
                    .is_some_and(|&node| replica.peers.is_up(node) && !replica.peers.is_full(node))
                {
                    target = target.min(matched.index());
                }
            }
        }
        // A follower that never gets there must not keep whole files for the sake of a few entries in each.
        target = target.max(self.too_old.min(*replica.unwanted.borrow()));
        let Some(target) =
            target.filter(|&target| Some(target) > log.purged.map(|purged| purged.index))
        else {
            return self.mark.map(|(_, at)| at + AGE);
        };

        let Some(raft) = &look.raft else {
            store.purge(replica.id, target);
            return self.mark.map(|(_, at)| at + AGE);
        };
        // openraft purges only what a snapshot covers.
        if metrics.snapshot.index() < Some(target) {
            drop(raft.trigger().snapshot().await);
            drop(
                raft.wait(Some(TICK))
                    .metrics(|metrics| metrics.snapshot.index() >= Some(target), "")
                    .await,
            );
        }
        drop(raft.trigger().purge_log(target).await);
        replica.purging.send_replace(target);
        // Looking again at once would find the purge unfinished, and ask for it again.
        drop(
            raft.wait(Some(TICK))
                .metrics(|metrics| metrics.purged.index() >= Some(target), "")
                .await,
        );
        Some(*now + TICK)
    }
}
