//! The nodes that a client knows, and the search for a node that answers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use millrace_pacing::Backoff;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::node::Node;
use crate::security::Security;
use crate::{Error, ErrorCode, Isolation};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a node may be silent before the next one is asked as well.
const HEDGE_AFTER: Duration = Duration::from_millis(200);
/// The pauses before a node that has failed a call is asked again.
const ASK_AGAIN: Backoff = Backoff::millis(33, 100);
/// How long a call may go on failing before that is logged.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(2);
/// The most addresses kept besides those that the client was given.
const MAX_LEARNED_NODES: usize = 1024;

/// The pause before a write or a stream is tried again: 33 to 50 ms. It does not grow, because it adds to failover time.
pub(crate) fn retry_pause() -> Duration {
    Backoff::millis(33, 33).pause()
}

/// The connections to one cluster, and the settings of every call over them. Clones share their connections.
#[derive(Clone, Debug)]
pub(crate) struct NodePool {
    servers: Arc<[String]>,
    /// The node that answered last comes first.
    nodes: Arc<Mutex<Vec<Arc<Node>>>>,
    pub timeout: Duration,
    pub isolation: Isolation,
    pub security: Security,
}

impl NodePool {
    pub fn new(servers: Arc<[String]>) -> Self {
        Self {
            servers,
            nodes: Arc::default(),
            timeout: DEFAULT_TIMEOUT,
            isolation: Isolation::Committed,
            security: Security::default(),
        }
    }

    /// Leaves the shared connections behind, because they were made with the old settings.
    pub fn change_security(&mut self) -> &mut Security {
        self.nodes = Arc::default();
        &mut self.security
    }

    /// A pool with no connections, whose first choice is the server that `choice` picks.
    pub fn apart(&self, choice: usize) -> Self {
        let mut servers = self.servers.to_vec();
        servers.rotate_left(choice % self.servers.len().max(1));
        Self {
            servers: servers.into(),
            nodes: Arc::default(),
            ..self.clone()
        }
    }

    /// The node at `address`, which becomes a candidate for later calls.
    pub fn node(&self, address: &str) -> Result<Arc<Node>, Error> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.iter().find(|node| node.address == address) {
            return Ok(node.clone());
        }
        if self.security.login.has_password() {
            self.security.check_password_route(address)?;
        }
        nodes.truncate(self.servers.len() + MAX_LEARNED_NODES - 1);
        let node = Node::new(address, &self.security)?;
        nodes.push(node.clone());
        Ok(node)
    }

    /// Every known node, the most promising first.
    pub fn candidates(&self) -> Result<Vec<Arc<Node>>, Error> {
        if self.servers.is_empty() {
            let message = "the client was given no servers; name at least one node as HOST:PORT";
            return Err(Error::refused(ErrorCode::InvalidRequest, message));
        }
        for server in self.servers.iter() {
            self.node(server)?;
        }
        let mut nodes = self.nodes.lock().clone();
        nodes.sort_by_cached_key(|node| node.is_avoided());
        Ok(nodes)
    }

    pub fn prefer(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.lock();
        if let Some(place) = nodes.iter().position(|known| Arc::ptr_eq(known, node)) {
            nodes[..=place].rotate_right(1);
        }
    }

    pub fn demote(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.lock();
        nodes.sort_by_key(|known| Arc::ptr_eq(known, node));
    }

    /// Makes a call that is safe to repeat, until a node answers it, refuses it for good, or the timeout passes.
    pub async fn ask<T, F>(&self, call: impl Fn(Arc<Node>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.ask_among(self.candidates()?, self.timeout, call).await
    }

    /// Lists every page. `page` is given a page token, and returns that page's items and the next token.
    pub async fn ask_pages<T, F>(
        &self,
        page: impl Fn(Arc<Node>, String) -> F,
    ) -> Result<Vec<T>, Error>
    where
        F: Future<Output = Result<(Vec<T>, String), Error>>,
    {
        let mut all = Vec::new();
        let mut token = String::new();
        loop {
            let (items, next_token) = self.ask(|node| page(node, token.clone())).await?;
            all.extend(items);
            if next_token.is_empty() {
                return Ok(all);
            }
            token = next_token;
        }
    }

    /// Like [`ask`](Self::ask), of these nodes in turn. A call to a silent node stays open while the others are asked.
    pub async fn ask_among<T, F>(
        &self,
        nodes: Vec<Arc<Node>>,
        timeout: Duration,
        call: impl Fn(Arc<Node>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let started = Instant::now();
        // Each node that has no call under way, with the earliest time for its next call.
        let mut idle =
            VecDeque::from_iter(nodes.iter().map(|node| (node.clone(), started, ASK_AGAIN)));
        let mut calls = FuturesUnordered::new();
        let mut next_call = started;
        let mut failure = None;
        let mut warned = false;
        loop {
            let due = idle
                .front()
                .map(|(_, earliest, _)| next_call.max(*earliest));
            tokio::select! {
                biased;
                Some((node, mut backoff, result)) = calls.next() => {
                    let error: Error = match result {
                        Err(error) if Error::is_retriable(&error) => error,
                        answer => {
                            self.prefer(&node);
                            return answer.map_err(|error| error.with_doubt(false));
                        }
                    };
                    let error = error.or_earlier(failure.take());
                    if !warned && (WARN_AFTER..timeout / 2).contains(&started.elapsed()) {
                        tracing::warn!("{error} (trying for up to {timeout:?})");
                        warned = true;
                    }
                    failure = Some(error);
                    next_call = Instant::now();
                    idle.push_back((node, next_call + Backoff::pause(&mut backoff), backoff));
                }
                () = sleep_until(started + timeout) => {
                    let addresses: Vec<_> = nodes.iter().map(|node| node.address.as_str()).collect();
                    let silence = || Error::unreachable(&addresses.join(" or "), "no answer came");
                    return Err(failure.unwrap_or_else(silence).with_doubt(false).after(timeout));
                }
                () = sleep_until(due.unwrap_or(started)), if due.is_some() => {
                    let (node, _, backoff) = idle.pop_front().expect("a call is due only while a node is idle");
                    let answer = call(node.clone());
                    calls.push(async move { (node, backoff, answer.await) });
                    next_call = Instant::now() + HEDGE_AFTER;
                }
            }
        }
    }
}
