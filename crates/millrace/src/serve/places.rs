//! Limits on how many connections are open.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A limit, which the listeners that have clones of it share.
#[derive(Clone)]
pub struct Places {
    limit: usize,
    free: Arc<Semaphore>,
    /// The last connection that came was refused for want of a place.
    has_refused: Arc<AtomicBool>,
    /// How many one address may have, and for each address, what its connections hold clones of.
    shares: Option<(usize, HashMap<IpAddr, Arc<()>>)>,
}

/// One connection's, until it is dropped.
pub struct Place {
    pub taken_at: Instant,
    _permit: OwnedSemaphorePermit,
    _share: Option<Arc<()>>,
}

impl Places {
    pub fn new(limit: u64) -> Self {
        let limit = limit as usize;
        Self {
            limit,
            free: Semaphore::new(limit).into(),
            has_refused: Arc::default(),
            shares: None,
        }
    }

    /// A small limit for one listener, of which no one address can take more than a quarter.
    pub fn shared_out(limit: u64) -> Self {
        Self {
            shares: Some((limit.div_ceil(4) as usize, HashMap::new())),
            ..Self::new(limit)
        }
    }

    /// The limit, if a connection has been refused for it and no place has come free since.
    pub fn exceeded(&self) -> Option<usize> {
        let is_full = self.free.available_permits() == 0;
        (is_full && self.has_refused.load(Relaxed)).then_some(self.limit)
    }

    /// The error says which limit has been reached.
    pub fn take(&mut self, address: IpAddr) -> Result<Place, String> {
        let mut _share = None;
        if let Some((most, held)) = &mut self.shares {
            held.retain(|_, it| Arc::strong_count(it) > 1);
            let own = held.entry(address).or_default();
            if Arc::strong_count(own) > *most {
                return Err(format!(
                    "{most} connections from {address}, and refuses more from there"
                ));
            }
            _share = Some(own.clone());
        }
        let setting = if self.shares.is_none() {
            "max.connections and "
        } else {
            ""
        };
        let full = |_| {
            format!(
                "{} connections and refuses more; see {setting}`ulimit -n`",
                self.limit
            )
        };
        let permit = self.free.clone().try_acquire_owned();
        self.has_refused.store(permit.is_err(), Relaxed);
        Ok(Place {
            taken_at: Instant::now(),
            _permit: permit.map_err(full)?,
            _share,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_place() {
        let mut places = Places::shared_out(8);
        let mut take = |host| places.take([10, 0, 0, host].into()).ok();
        let mut held = Vec::from_iter([1, 1, 1, 2, 2, 3, 3, 4, 4, 5].map(&mut take));
        assert_eq!(
            Vec::from_iter((0..held.len()).filter(|&it| held[it].is_none())),
            [2, 9]
        );
        held.remove(0);
        assert!(take(1).is_some());
    }
}
