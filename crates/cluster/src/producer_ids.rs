//! Hands out producer ids, and knows them again.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_error::Error;
use millrace_replication::Replication;
use tokio::sync::Mutex;

use crate::Freshness::{Current, Local};
use crate::state::GROUP;
use crate::wire::command;
use crate::{Catalog, Feature, MetadataClient};

/// Producer ids are reserved this many at a time. A block is given up after a while, so that ids rise with time
/// across nodes, and a partition can tell a new producer from one that it has forgotten.
const PRODUCER_ID_BLOCK: u32 = 1000;
const PRODUCER_ID_BLOCK_LIFE: Duration = Duration::from_secs(60);

/// Transactional producers get the odd ids, so any node can tell one without asking a coordinator.
fn is_odd(id: i64) -> bool {
    id % 2 == 1
}

/// Hands out producer ids from blocks that this node reserves.
pub struct ProducerIds {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) replication: Arc<Replication>,
    /// The ids left, and when they were reserved.
    pub(crate) block: Mutex<(Range<i64>, Instant)>,
}

impl ProducerIds {
    /// Refuses an id that this cluster did not give out. Two producers with one id would take each other for repeats.
    ///
    /// Returns whether the id is known to belong to a transactional id.
    pub async fn check_producer_id(&self, id: i64) -> Result<bool, Error> {
        let look_up = |catalog: &Catalog| {
            let state = catalog.state.read();
            let is_known = state.producer_ids().contains(&id);
            is_known.then(|| state.is_typed_producer_id(id) && is_odd(id))
        };
        if let Some(is_transactional) = look_up(self.metadata.catalog(Local).await?) {
            return Ok(is_transactional);
        }
        look_up(self.metadata.catalog(Current).await?).ok_or_else(|| {
            Error::invalid(format!(
                "producer id {id} was not given out by this cluster; get one from CreateProducer"
            ))
        })
    }

    /// A producer id that has never been used.
    pub async fn new_producer_id(&self) -> Result<i64, Error> {
        Ok(self.new_producer_ids().await?.0)
    }

    /// An id that has never been used, for the producer of a transactional id.
    pub async fn new_transactional_producer_id(&self) -> Result<i64, Error> {
        Ok(self.new_producer_ids().await?.1)
    }

    /// An even id and an odd one.
    async fn new_producer_ids(&self) -> Result<(i64, i64), Error> {
        let unled = |why| Error::unavailable(format!("no producer id can be reserved: {why}"));
        let catalog = self.metadata.catalog(Local).await?;
        if self.block.lock().await.0.is_empty() {
            // Outside the lock, so that callers wait for an election together.
            let plan = catalog.plan();
            let router = &self.metadata.router;
            let led = router.leader(&plan, Instant::now()).await;
            led.map_err(|error| unled(error.message))?;
        }
        let (ids, reserved) = &mut *self.block.lock().await;
        let has_types = self.metadata.supports(Feature::Level4);
        let is_outdated = reserved.elapsed() > PRODUCER_ID_BLOCK_LIFE
            || has_types && !catalog.state.read().is_typed_producer_id(ids.start);
        if ids.is_empty() || is_outdated && self.replication.leader(GROUP).is_some() {
            let reserve = match has_types {
                true => command::Kind::ReserveTypedProducerIds(PRODUCER_ID_BLOCK),
                false => command::Kind::ReserveProducerIds(PRODUCER_ID_BLOCK),
            };
            if let Ok((outcome, _)) = self.metadata.propose(reserve).await {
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
