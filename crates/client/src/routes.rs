//! Where a topic's partitions are led, kept fresh in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_proto::v1::list_offsets_request::Target;
use millrace_proto::v1::{self, partition_offset};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::node::Node;
use crate::pool::{NodePool, WARN_AFTER};
use crate::{Error, ErrorCode, PartitionOffset, StartAt};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_REFRESH_INTERVAL: Duration = Duration::from_millis(50);
const SECOND_OPINION_TIMEOUT: Duration = Duration::from_millis(300);

/// One node's view of a topic.
#[derive(Debug)]
pub(crate) struct Routes {
    pub topic: v1::Topic,
    pub boundaries: Vec<v1::Boundary>,
    leaders: Vec<Option<u32>>,
    up: BTreeMap<u32, Arc<Node>>,
    /// The node that gave this view, which the client can therefore reach.
    source: Arc<Node>,
}

impl Routes {
    pub async fn fetch(pool: &NodePool, topic: &str) -> Result<Self, Error> {
        pool.ask(|node| Self::ask(pool, node, topic)).await
    }

    pub async fn ask(pool: &NodePool, source: Arc<Node>, topic: &str) -> Result<Self, Error> {
        let request = v1::GetRoutesRequest {
            topic: topic.into(),
        };
        let response = source.answer(source.cluster().get_routes(request).await)?;
        let topic = response.topic.filter(|_| !response.routes.is_empty());
        let addresses = response.addresses.iter();
        Ok(Self {
            topic: topic.ok_or_else(|| Error::malformed_answer("has no routes"))?,
            boundaries: response.boundaries,
            leaders: response.routes.iter().map(|route| route.leader).collect(),
            up: addresses
                .filter_map(|(&id, address)| Some((id, pool.node(address).ok()?)))
                .collect(),
            source,
        })
    }

    /// The number of partitions, draining partitions included.
    pub fn partition_count(&self) -> u32 {
        self.leaders.len() as u32
    }

    pub fn check_partition(&self, partition: u32) -> Result<(), Error> {
        let name = &self.topic.name;
        let count = self.partition_count();
        if partition < count {
            return Ok(());
        }
        let last = count - 1;
        let message =
            format!("topic {name:?} has no partition {partition}; choose from 0 to {last}");
        Err(Error::refused(ErrorCode::PartitionNotFound, message))
    }

    /// The partition's leader, if it has one that is up.
    pub fn leader(&self, partition: u32) -> Option<u32> {
        let leader = *self.leaders.get(partition as usize)?;
        leader.filter(|leader| self.up.contains_key(leader))
    }

    /// The partition's leader if the client can reach it, and otherwise a node that will forward.
    pub fn node_for(&self, partition: u32) -> &Arc<Node> {
        let leader = self.leader(partition).map(|leader| &self.up[&leader]);
        leader
            .filter(|node| !node.is_avoided())
            .unwrap_or(&self.source)
    }

    /// Whether these routes are for the same topic as `earlier`, and of the same layout epoch or a later one.
    pub fn follow(&self, earlier: &Self) -> bool {
        self.topic.id == earlier.topic.id && self.topic.layout_epoch >= earlier.topic.layout_epoch
    }

    /// Finds `place` in each of `partitions`, in their order. It fails unless all of them answer.
    pub async fn find_offsets(
        &self,
        pool: &NodePool,
        partitions: Vec<u32>,
        place: StartAt,
    ) -> Result<Vec<PartitionOffset>, Error> {
        let target = match place {
            StartAt::Start => Target::Position(v1::Position::Start.into()),
            StartAt::End => Target::Position(v1::Position::End.into()),
            StartAt::Timestamp(timestamp) => Target::Timestamp(timestamp),
            StartAt::Offset(offset) => {
                let given = |partition| PartitionOffset {
                    partition,
                    offset,
                    timestamp: None,
                };
                return Ok(partitions.into_iter().map(given).collect());
            }
        };
        let request = &v1::ListOffsetsRequest {
            topic: self.topic.name.clone(),
            topic_id: self.topic.id.clone(),
            partitions,
            target: Some(target),
            isolation: pool.isolation as i32,
        };
        let ask = pool.ask(|node| async move {
            let response = node.answer(node.records().list_offsets(request.clone()).await)?;
            if response.offsets.len() != request.partitions.len() {
                return Err(Error::malformed_answer("leaves out a partition"));
            }
            response.offsets.into_iter().map(found).collect()
        });
        ask.await
    }

    fn lack_a_leader(&self) -> bool {
        (0..self.partition_count()).any(|partition| self.leader(partition).is_none())
    }

    async fn refreshed(&self, pool: &NodePool) -> Option<Self> {
        let ask = |node| Self::ask(pool, node, &self.topic.name);
        let mut nodes = pool.candidates().ok()?;
        let first = pool.ask_among(nodes.clone(), WARN_AFTER, ask).await.ok()?;
        nodes.retain(|node| !Arc::ptr_eq(node, &first.source));
        if nodes.is_empty() || (first.up.len() >= self.up.len() && !first.lack_a_leader()) {
            return Some(first);
        }
        // A node that is cut off from the others still answers, so believe the node that sees more nodes up.
        let best = match pool.ask_among(nodes, SECOND_OPINION_TIMEOUT, ask).await {
            Ok(second) if second.up.len() > first.up.len() => second,
            _ => first,
        };
        pool.prefer(&best.source);
        Some(best)
    }
}

fn found(answer: v1::PartitionOffset) -> Result<PartitionOffset, Error> {
    match answer.result {
        Some(partition_offset::Result::Offset(offset)) => Ok(PartitionOffset {
            partition: answer.partition,
            offset,
            timestamp: answer.timestamp,
        }),
        Some(partition_offset::Result::Error(error)) => Err(Error::from_node(error)),
        None => Err(Error::malformed_answer("has no offset")),
    }
}

/// The latest routes of one topic, pinned to its id. The refreshing stops with the last clone.
#[derive(Clone, Debug)]
pub(crate) struct RouteWatch {
    latest: watch::Receiver<Arc<Routes>>,
    hurry: Arc<Notify>,
    _refreshing: Arc<AbortOnDropHandle<()>>,
}

impl RouteWatch {
    pub async fn start(pool: &NodePool, topic: &str) -> Result<Self, Error> {
        let (publisher, latest) = watch::channel(Arc::new(Routes::fetch(pool, topic).await?));
        let hurry = Arc::new(Notify::new());
        let refreshing = tokio::spawn(keep_fresh(pool.clone(), publisher, hurry.clone()));
        Ok(Self {
            latest,
            hurry,
            _refreshing: Arc::new(AbortOnDropHandle::new(refreshing)),
        })
    }

    pub fn latest(&self) -> Arc<Routes> {
        self.latest.borrow().clone()
    }

    /// Asks for a refresh ahead of time.
    pub fn hurry(&self) {
        self.hurry.notify_one();
    }

    /// Waits until the routes meet `condition`. Cancel-safe.
    pub async fn until(&mut self, condition: impl FnMut(&Arc<Routes>) -> bool) -> Arc<Routes> {
        if let Ok(routes) = self.latest.wait_for(condition).await {
            return routes.clone();
        }
        std::future::pending().await
    }
}

async fn keep_fresh(pool: NodePool, publisher: watch::Sender<Arc<Routes>>, hurry: Arc<Notify>) {
    loop {
        sleep(SHORTEST_REFRESH_INTERVAL).await;
        let remaining = REFRESH_INTERVAL - SHORTEST_REFRESH_INTERVAL;
        _ = timeout(remaining, hurry.notified()).await;
        let known = publisher.borrow().clone();
        // A deleted topic keeps its last routes: reads and writes carry its id, and are told that it is gone.
        let fresh = known.refreshed(&pool).await;
        if let Some(fresh) = fresh.filter(|fresh| fresh.follow(&known)) {
            publisher.send_replace(Arc::new(fresh));
        }
    }
}
