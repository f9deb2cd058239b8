//! Keeps a stream's pipelined requests in order while some of them are routed again.
//!
//! Within one layout epoch a key has one partition, which keeps the order of placing. So it is enough that no request is
//! placed in an epoch before all earlier ones have been, or have ended.

use std::collections::BTreeMap;

use tokio::sync::watch;

/// A stream's unfinished requests by number, each with the epoch that it was last placed in. Those never rise from one to the next.
#[derive(Clone, Debug, Default)]
pub struct Lineup(watch::Sender<BTreeMap<u64, u32>>);

/// One request's place. Dropping it ends the request.
pub struct Turn(Lineup, u64);

impl Lineup {
    pub(super) fn join(self) -> Turn {
        let mut number = 0;
        self.0.send_modify(|line| {
            number = line.last_key_value().map_or(0, |(last, _)| last + 1);
            line.insert(number, 0);
        });
        Turn(self, number)
    }
}

impl Turn {
    /// Resolves once it may be placed in this epoch.
    pub async fn wait(&self, layout_epoch: u32) {
        let is_next = |line: &BTreeMap<u64, u32>| {
            line.range(..self.1)
                .next_back()
                .is_none_or(|(_, &ahead)| ahead >= layout_epoch)
        };
        drop(self.0.0.subscribe().wait_for(is_next).await);
    }

    pub fn note_placed(&self, layout_epoch: u32) {
        self.0
            .0
            .send_modify(|line| _ = line.insert(self.1, layout_epoch));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.send_modify(|line| _ = line.remove(&self.1));
    }
}
