//! Tells the coordinator that the member is alive, and hears of changes to its partitions, in one long poll.
//!
//! Each renewal extends the member's lease, and a feeder checks the lease after each read. Without the lease:
//!
//! 1. Member A gets partition 0 through node 1, which has a replica and so can read without the coordinator.
//! 2. Node 1 loses contact with the coordinator. A's session times out, and the coordinator fences A.
//! 3. The coordinator gives partition 0 to member B. Node 1 does not hear of the change.
//! 4. Node 1 goes on sending partition 0's new records to A, and both members process them.
//!
//! The lease counts from A's last sign of life before the poll was sent, and the coordinator's timer from no earlier.
//! So the lease runs out before step 2 fences A. The lease's clock counts suspended time, so a pause extends nothing.

use std::sync::Arc;
use std::time::Duration;

use boot_time::Instant;
use millrace_coordinator::wire::{Watch, question};
use millrace_error::Error;

use super::Session;

const WATCHES_PER_TIMEOUT: u32 = 10;
const LONGEST_WATCH: Duration = Duration::from_millis(500);

impl Session {
    /// Ends only when the coordinator cannot be reached.
    pub(super) async fn watch(self: Arc<Self>) -> Result<(), Error> {
        let route = self.services.shards.route(&self.join.group).await?;
        let wait = LONGEST_WATCH.min(self.join.session_timeout / WATCHES_PER_TIMEOUT);
        let pulse = match self.join.sends_heartbeats {
            true => &self.requested,
            false => &self.caller.pulse,
        };
        let mut known_epoch = 0;
        loop {
            let asked = Instant::now();
            let silence = pulse.silence();
            // A node that led the shard before it was suspended may still answer as its leader.
            let is_resuming = self.services.contact.is_resuming();
            let watch = Watch {
                sender: Some(self.sender()),
                known_epoch,
                silent_ms: silence.as_millis().try_into().unwrap_or(u32::MAX),
                wait_ms: wait.as_millis() as u32,
            };
            let reply = route.ask(question::Kind::Watch(watch)).await?;
            if reply.renewed && reply.epoch != 0 && !is_resuming {
                self.renew_lease(asked - silence);
            }
            if reply.epoch != known_epoch || reply.epoch == 0 {
                self.changed.notify_one();
            }
            known_epoch = reply.epoch;
        }
    }

    /// The coordinator counts the session timeout from `heard`, or later.
    pub(super) fn renew_lease(&self, heard: Instant) {
        let until = heard + self.join.session_timeout;
        self.lease.send_modify(|lease| *lease = until.max(*lease));
    }
}
