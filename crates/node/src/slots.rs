//! Limits on how many connections are open.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A limit on open connections. Listeners that hold clones of it are limited together.
#[derive(Clone)]
pub struct Slots {
    limit: usize,
    free: Arc<Semaphore>,
    /// The last connection that came was refused for want of a slot.
    has_refused: Arc<AtomicBool>,
    /// The limit for one IP address, and for each address an `Arc` whose clones count its connections.
    per_address: Option<(usize, HashMap<IpAddr, Arc<()>>)>,
}

/// One connection's slot within the limit, which is freed when this is dropped.
pub struct Slot {
    pub taken_at: Instant,
    _permit: OwnedSemaphorePermit,
    _address_count: Option<Arc<()>>,
}

impl Slots {
    pub fn new(limit: u64) -> Self {
        let limit = limit as usize;
        Self {
            limit,
            free: Semaphore::new(limit).into(),
            has_refused: Arc::default(),
            per_address: None,
        }
    }

    /// A small limit for one listener, of which no one address can take more than a quarter.
    pub fn shared_out(limit: u64) -> Self {
        Self {
            per_address: Some((limit.div_ceil(4) as usize, HashMap::new())),
            ..Self::new(limit)
        }
    }

    /// The limit, if a connection has been refused for it and no slot has come free since.
    pub fn exceeded(&self) -> Option<usize> {
        let is_full = self.free.available_permits() == 0;
        (is_full && self.has_refused.load(Relaxed)).then_some(self.limit)
    }

    /// The error says which limit has been reached.
    pub fn take(&mut self, address: IpAddr) -> Result<Slot, String> {
        let mut _address_count = None;
        if let Some((most, held)) = &mut self.per_address {
            held.retain(|_, it| Arc::strong_count(it) > 1);
            let own = held.entry(address).or_default();
            if Arc::strong_count(own) > *most {
                return Err(format!(
                    "{most} connections from {address}, and refuses more from there"
                ));
            }
            _address_count = Some(own.clone());
        }
        let settings = match self.per_address {
            None => "max.connections and `ulimit -n`",
            Some(_) => "`ulimit -n`",
        };
        let limit = self.limit;
        let full = |_| format!("{limit} connections and refuses more; see {settings}");
        let permit = self.free.clone().try_acquire_owned();
        self.has_refused.store(permit.is_err(), Relaxed);
        Ok(Slot {
            taken_at: Instant::now(),
            _permit: permit.map_err(full)?,
            _address_count,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_slot() {
        let mut slots = Slots::shared_out(8);
        let mut take = |host| slots.take([10, 0, 0, host].into()).ok();
        let mut held = Vec::from_iter([1, 1, 1, 2, 2, 3, 3, 4, 4, 5].map(&mut take));
        assert_eq!(
            Vec::from_iter((0..held.len()).filter(|&it| held[it].is_none())),
            [2, 9]
        );
        held.remove(0);
        assert!(take(1).is_some());
    }
}
