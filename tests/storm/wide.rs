//! A topic of many partitions that are seldom written to, so that faults find most of their replicas idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_client::{Admin, NewTopic};
use millrace_proto::v1::produce_result;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::schedule::FOUNDERS;
use crate::harness::{Api, Cluster, DEADLINE, fetch_request, text_records, to_partition, values};

const WIDE: &str = "wide";
const PAUSE: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(2);

/// The values that were acknowledged at each partition and offset.
type Acknowledged = BTreeMap<(u32, u64), Vec<String>>;

pub struct WideTopic {
    acknowledged: Arc<Mutex<Acknowledged>>,
    writers: Vec<AbortOnDropHandle<()>>,
}

impl WideTopic {
    /// Creates the topic, and writes to its partitions at random through each founder.
    pub async fn start(cluster: &Cluster, admin: &Admin, seed: u64, partitions: u32) -> Self {
        let topic = NewTopic::new(WIDE).partitions(partitions);
        admin
            .create_topic(topic.config("retention.ms", "-1"))
            .await
            .unwrap();
        let acknowledged = Arc::<Mutex<Acknowledged>>::default();
        let writers = FOUNDERS.map(|id| {
            let random = fastrand::Rng::with_seed(seed << 8 | u64::from(id));
            let writing = write(
                cluster.api(id),
                id,
                random,
                partitions,
                acknowledged.clone(),
            );
            AbortOnDropHandle::new(tokio::spawn(writing))
        });
        Self {
            acknowledged,
            writers: writers.into(),
        }
    }

    pub fn stop_writing(&mut self) {
        self.writers.clear();
    }

    pub fn records(&self) -> u64 {
        self.acknowledged.lock().len() as u64
    }

    /// Says so, if a node lacks an acknowledged record or has another at its offset.
    pub async fn audit(&self, cluster: &Cluster) -> Option<String> {
        let acknowledged = self.acknowledged.lock().clone();
        let apis = FOUNDERS.map(|id| cluster.api(id));
        for (((partition, offset), written), api) in
            acknowledged.into_iter().zip(apis.iter().cycle())
        {
            let began = Instant::now();
            let read = loop {
                match api
                    .records()
                    .fetch(fetch_request(WIDE, partition, offset))
                    .await
                {
                    Ok(response) => break values(&response.get_ref().records).into_iter().next(),
                    Err(_) if began.elapsed() < DEADLINE => sleep(PAUSE).await,
                    Err(error) => break Some(error.to_string()),
                }
            };
            if written != read.as_slice() {
                return Some(format!(
                    "{WIDE}-{partition} has {read:?} at {offset}, where {written:?} was acknowledged"
                ));
            }
        }
        None
    }
}

async fn write(
    api: Api,
    node: u32,
    mut random: fastrand::Rng,
    partitions: u32,
    acknowledged: Arc<Mutex<Acknowledged>>,
) {
    for number in 0u64.. {
        let partition = random.u32(..partitions);
        let value = format!("{node}-{number}");
        let request = to_partition(WIDE, partition, text_records(&[&value]));
        if let Ok(Ok(response)) = timeout(PATIENCE, api.records().produce(request)).await
            && let Some(produce_result::Result::BaseOffset(offset)) =
                response.get_ref().results[0].result
        {
            acknowledged
                .lock()
                .entry((partition, offset))
                .or_default()
                .push(value);
        }
        sleep(PAUSE).await;
    }
}
