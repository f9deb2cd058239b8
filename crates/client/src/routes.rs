//! Where a topic's partitions are led, kept fresh in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_proto::v1;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::client::WARN_AFTER;
use crate::node::Node;
use crate::{Client, Error};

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
    /// The node that gave this view, so one that the client can reach.
    source: Arc<Node>,
}

impl Routes {
    pub async fn fetch(client: &Client, topic: &str) -> Result<Self, Error> {
        client.ask(|node| Self::ask(client, node, topic)).await
    }

    pub async fn ask(client: &Client, source: Arc<Node>, topic: &str) -> Result<Self, Error> {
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
                .filter_map(|(&id, address)| Some((id, client.node(address).ok()?)))
                .collect(),
            source,
        })
    }

    /// With those that are draining.
    pub fn partition_count(&self) -> u32 {
        self.leaders.len() as u32
    }

    pub fn check_partition(&self, partition: u32) -> Result<(), Error> {
        let (name, count) = (&self.topic.name, self.partition_count());
        if partition < count {
            return Ok(());
        }
        Err(Error::no_partition(name, partition, count))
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

    /// Whether these are for the same topic as `earlier`, and not from before it was last resized.
    pub fn follow(&self, earlier: &Self) -> bool {
        self.topic.id == earlier.topic.id && self.topic.layout_epoch >= earlier.topic.layout_epoch
    }

    fn lack_a_leader(&self) -> bool {
        (0..self.partition_count()).any(|partition| self.leader(partition).is_none())
    }

    async fn refreshed(&self, client: &Client) -> Option<Self> {
        let ask = |node| Self::ask(client, node, &self.topic.name);
        let mut nodes = client.candidates().ok()?;
        let first = client
            .ask_among(nodes.clone(), WARN_AFTER, ask)
            .await
            .ok()?;
        nodes.retain(|node| !Arc::ptr_eq(node, &first.source));
        if nodes.is_empty() || (first.up.len() >= self.up.len() && !first.lack_a_leader()) {
            return Some(first);
        }
        // A node that is cut off from the others still answers, so believe whichever sees more of them.
        let best = match client.ask_among(nodes, SECOND_OPINION_TIMEOUT, ask).await {
            Ok(second) if second.up.len() > first.up.len() => second,
            _ => first,
        };
        client.prefer(&best.source);
        Some(best)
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
    pub async fn start(client: &Client, topic: &str) -> Result<Self, Error> {
        let (publisher, latest) = watch::channel(Arc::new(Routes::fetch(client, topic).await?));
        let hurry = Arc::new(Notify::new());
        let refreshing = tokio::spawn(keep_fresh(client.clone(), publisher, hurry.clone()));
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
        let met = self
            .latest
            .wait_for(condition)
            .await
            .map(|routes| routes.clone())
            .ok();
        match met {
            Some(routes) => routes,
            None => std::future::pending().await,
        }
    }
}

async fn keep_fresh(client: Client, publisher: watch::Sender<Arc<Routes>>, hurry: Arc<Notify>) {
    loop {
        sleep(SHORTEST_REFRESH_INTERVAL).await;
        _ = timeout(
            REFRESH_INTERVAL - SHORTEST_REFRESH_INTERVAL,
            hurry.notified(),
        )
        .await;
        let known = publisher.borrow().clone();
        // A deleted topic keeps its last routes: reads and writes carry its id, and are told that it is gone.
        let fresh = known.refreshed(&client).await;
        if let Some(fresh) = fresh.filter(|fresh| fresh.follow(&known)) {
            publisher.send_replace(Arc::new(fresh));
        }
    }
}
