//! Hands out producer ids, and knows them again.

use std::time::{Duration, Instant};

use crate::machine::{GROUP, Metadata};
use crate::wire::command;
use crate::{Cluster, ClusterError, Feature};

/// Producer ids are reserved this many at a time. A block is given up after a while, so that ids rise with time
/// across nodes, and a partition can tell a new producer from one that it has forgotten.
const PRODUCER_ID_BLOCK: u32 = 1000;
const PRODUCER_ID_BLOCK_LIFE: Duration = Duration::from_secs(60);

/// Transactional producers get the odd ids, so any node can tell one without asking a coordinator.
fn is_odd(id: i64) -> bool {
    id % 2 == 1
}

impl Cluster {
    /// Refuses an id that this cluster did not give out. Two producers with one id would take each other for repeats.
    ///
    /// Returns whether the id is known to belong to a transactional id.
    pub async fn check_producer_id(&self, id: i64) -> Result<bool, ClusterError> {
        let look_up = |metadata: &Metadata| {
            let state = metadata.state.read();
            let is_known = state.producer_ids().contains(&id);
            is_known.then(|| state.is_typed_producer_id(id) && is_odd(id))
        };
        if let Some(is_transactional) = look_up(self.metadata().await?) {
            return Ok(is_transactional);
        }
        look_up(self.current().await?).ok_or_else(|| {
            ClusterError::Invalid(format!(
                "producer id {id} was not given out by this cluster; get one from CreateProducer"
            ))
        })
    }

    /// A producer id that has never been used.
    pub async fn new_producer_id(&self) -> Result<i64, ClusterError> {
        Ok(self.new_producer_ids().await?.0)
    }

    /// One that has never been used, for the producer of a transactional id.
    pub async fn new_transactional_producer_id(&self) -> Result<i64, ClusterError> {
        Ok(self.new_producer_ids().await?.1)
    }

    /// An even id and an odd one.
    async fn new_producer_ids(&self) -> Result<(i64, i64), ClusterError> {
        let unled =
            |why| ClusterError::Unavailable(format!("no producer id can be reserved: {why}"));
        let metadata = self.metadata().await?;
        if self.producer_ids.lock().await.0.is_empty() {
            // Outside the lock, so that callers wait for an election together.
            self.leader(&metadata.plan(), Instant::now())
                .await
                .map_err(unled)?;
        }
        let (ids, reserved) = &mut *self.producer_ids.lock().await;
        let has_types = self.supports(Feature::Level4);
        let is_outdated = reserved.elapsed() > PRODUCER_ID_BLOCK_LIFE
            || has_types && !metadata.state.read().is_typed_producer_id(ids.start);
        if ids.is_empty() || is_outdated && self.replication.leader(GROUP).is_some() {
            let reserve = match has_types {
                true => command::Kind::ReserveTypedProducerIds(PRODUCER_ID_BLOCK),
                false => command::Kind::ReserveProducerIds(PRODUCER_ID_BLOCK),
            };
            if let Ok((outcome, _)) = self.propose(reserve).await {
                let first = outcome.first_producer_id;
                (*ids, *reserved) = (first..first + i64::from(PRODUCER_ID_BLOCK), Instant::now());
            }
        }
        match ids.next().zip(ids.next()) {
            Some((odd, even)) if is_odd(odd) => Ok((even, odd)),
            Some(even_and_odd) => Ok(even_and_odd),
            None => Err(unled(
                "no majority answered; see `millrace cluster status`".into(),
            )),
        }
    }
}
