//! Hands out producer ids, and knows them again.

use std::time::{Duration, Instant};

use crate::machine::{GROUP, Metadata};
use crate::wire::{Outcome, command};
use crate::{Cluster, ClusterError};

/// Producer ids are reserved this many at a time. A block is given up after a while, so that ids rise with time
/// across nodes, and a partition can tell a new producer from one that it has forgotten.
const PRODUCER_ID_BLOCK: u32 = 1000;
const PRODUCER_ID_BLOCK_LIFE: Duration = Duration::from_secs(60);

impl Cluster {
    /// Refuses an id that this cluster did not give out. Two producers with one id would take each other for repeats.
    pub async fn check_producer_id(&self, id: i64) -> Result<(), ClusterError> {
        let is_known = |metadata: &Metadata| metadata.state.read().producer_ids().contains(&id);
        if is_known(self.metadata().await?) || is_known(self.current().await?) {
            return Ok(());
        }
        Err(ClusterError::Invalid(format!(
            "producer id {id} was not given out by this cluster; get one from CreateProducer"
        )))
    }

    /// A producer id that has never been used.
    pub async fn new_producer_id(&self) -> Result<i64, ClusterError> {
        let unled =
            |why| ClusterError::Unavailable(format!("no producer id can be reserved: {why}"));
        if self.producer_ids.lock().await.0.is_empty() {
            // Outside the lock, so that callers wait for an election together.
            self.leader(&self.metadata().await?.plan(), Instant::now())
                .await
                .map_err(unled)?;
        }
        let (ids, reserved) = &mut *self.producer_ids.lock().await;
        if ids.is_empty()
            || reserved.elapsed() > PRODUCER_ID_BLOCK_LIFE
                && self.replication.leader(GROUP).is_some()
        {
            let block = self
                .propose(command::Kind::ReserveProducerIds(PRODUCER_ID_BLOCK))
                .await;
            if let Ok((
                Outcome {
                    first_producer_id: first,
                    ..
                },
                _,
            )) = block
            {
                (*ids, *reserved) = (first..first + i64::from(PRODUCER_ID_BLOCK), Instant::now());
            }
        }
        ids.next()
            .ok_or_else(|| unled("no majority answered; see `millrace cluster status`".into()))
    }
}
