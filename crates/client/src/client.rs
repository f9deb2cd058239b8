//! The entry point, and the search for a node that answers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::node::{Node, endpoint};
use crate::security::{Login, is_loopback};
use crate::{
    Admin, CommitMode, Consumer, ConsumerOptions, Error, ErrorCode, Isolation, Pipeline, Producer,
    ProducerOptions, Reader, StartAt, Tls, TopicReader, TransactionOptions, TransactionalProducer,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a node may be silent before the next one is asked as well.
const PATIENCE: Duration = Duration::from_millis(200);
/// The pause before a failed call is made again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long a call may go on failing before that is logged.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(2);
/// The most addresses kept besides those that the client was given.
const MAX_LEARNED_NODES: usize = 1024;

/// A handle on one cluster. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    servers: Arc<[String]>,
    /// The node that answered last comes first.
    nodes: Arc<Mutex<Vec<Arc<Node>>>>,
    pub(crate) timeout: Duration,
    pub(crate) isolation: Isolation,
    tls: Option<Tls>,
    login: Login,
    allows_plaintext_passwords: bool,
}

impl Client {
    /// A client for the cluster at these `HOST:PORT` addresses. Any one live node will do: the rest are learned.
    ///
    /// It connects on first use, so a bad address is reported by the first call.
    pub fn new(servers: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            servers: servers
                .into_iter()
                .map(|server| server.to_string())
                .collect(),
            nodes: Arc::default(),
            timeout: DEFAULT_TIMEOUT,
            isolation: Isolation::Committed,
            tls: None,
            login: Login::default(),
            allows_plaintext_passwords: false,
        }
    }

    /// Bounds each request together with its retries, never a whole stream. 30 s by default, and a year at most.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// What its readers and consumers see of transactions, and where partitions end. Only what is committed, by default.
    pub fn with_isolation(self, isolation: Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// Connects with TLS, to every node. By default it does not. The result shares no connection with earlier clones.
    pub fn with_tls(self, tls: Tls) -> Self {
        Self {
            tls: Some(tls),
            nodes: Arc::default(),
            ..self
        }
    }

    /// Logs in as this user. The password goes with every call, so beyond loopback it needs [TLS](Self::with_tls) or
    /// [consent](Self::with_plaintext_passwords).
    ///
    /// A wrong one fails a call with [`ErrorCode::Unauthenticated`]. The result shares no connection with earlier clones.
    pub fn with_login(self, user: &str, password: &str) -> Self {
        Self {
            login: Login::new(user, password),
            nodes: Arc::default(),
            ..self
        }
    }

    /// Lets passwords go to other hosts without TLS, on a network that you trust.
    ///
    /// By default a call that would send one fails with [`ErrorCode::InvalidRequest`], before anything is sent.
    pub fn with_plaintext_passwords(self) -> Self {
        Self {
            allows_plaintext_passwords: true,
            nodes: Arc::default(),
            ..self
        }
    }

    /// Whether this client would send a password to the node at `address`: over TLS, on loopback, or with consent.
    pub fn may_send_password_to(&self, address: &str) -> bool {
        self.tls.is_some() || self.allows_plaintext_passwords || is_loopback(address)
    }

    pub(crate) fn check_password_route(&self, address: &str) -> Result<(), Error> {
        if self.may_send_password_to(address) {
            return Ok(());
        }
        let message = format!(
            "{address} is not on loopback, and a password would be sent to it in the clear; use TLS with `with_tls`, or on a network that you trust, `with_plaintext_passwords`"
        );
        Err(Error::refused(ErrorCode::InvalidRequest, message))
    }

    /// Checks that `address` has the form `HOST:PORT`, without looking it up or connecting.
    pub fn check_address(address: &str) -> Result<(), Error> {
        endpoint(address, None).map(drop)
    }

    /// Manages topics, groups and users, and reports on the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.clone())
    }

    /// Starts a producer for `topic`, which must exist.
    pub async fn producer(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        Producer::start(self, topic, options, None).await
    }

    /// Takes over `transactional_id`: any other producer with it is fenced, and its open transaction is aborted.
    ///
    /// Give each process an id of its own, and the same one after a restart.
    pub async fn transactional_producer(
        &self,
        transactional_id: &str,
        options: TransactionOptions,
    ) -> Result<TransactionalProducer, Error> {
        TransactionalProducer::start(self, transactional_id, options).await
    }

    /// Joins `group` to read `topics`, and to write what comes of each record exactly once through `producer`.
    ///
    /// It commits only in transactions, whatever the options' commit mode.
    pub async fn pipeline(
        &self,
        group: &str,
        topics: impl IntoIterator<Item = impl Into<String>>,
        options: ConsumerOptions,
        producer: TransactionalProducer,
    ) -> Result<Pipeline, Error> {
        let consumer = self
            .consumer(group, topics, options.commit_mode(CommitMode::Manual))
            .await?;
        Ok(Pipeline::new(consumer, producer))
    }

    /// Joins `group`, which is created if need be, to read `topics`. It returns before partitions are assigned.
    ///
    /// A topic need not exist. One that is created later is read from its start, and so is a partition that is added.
    pub async fn consumer(
        &self,
        group: &str,
        topics: impl IntoIterator<Item = impl Into<String>>,
        options: ConsumerOptions,
    ) -> Result<Consumer, Error> {
        let topics = topics.into_iter().map(Into::into).collect();
        Consumer::join(self, group, topics, options).await
    }

    /// Starts reading one partition. [`StartAt::End`] is the end as it stands during this call.
    ///
    /// An offset that is out of range is reported by the first [`Reader::next`].
    pub async fn reader(
        &self,
        topic: &str,
        partition: u32,
        start: StartAt,
    ) -> Result<Reader, Error> {
        Reader::open(self, topic, partition, start).await
    }

    /// Starts reading every partition of `topic` from `start`, and any that is added later from its first record.
    ///
    /// [`StartAt::End`] is the end as it stands during this call, so it needs a leader for every partition.
    pub async fn topic_reader(&self, topic: &str, start: StartAt) -> Result<TopicReader, Error> {
        TopicReader::open(self, topic, start).await
    }

    /// A client with no connections, whose first choice is the server that `choice` picks.
    pub(crate) fn apart(&self, choice: usize) -> Self {
        let mut servers = self.servers.to_vec();
        servers.rotate_left(choice % self.servers.len().max(1));
        Self {
            servers: servers.into(),
            nodes: Arc::default(),
            ..self.clone()
        }
    }

    /// The node at `address`, which becomes a candidate for later calls.
    pub(crate) fn node(&self, address: &str) -> Result<Arc<Node>, Error> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.iter().find(|node| node.address == address) {
            return Ok(node.clone());
        }
        if self.login.has_password() {
            self.check_password_route(address)?;
        }
        nodes.truncate(self.servers.len() + MAX_LEARNED_NODES - 1);
        let node = Node::new(address, self.tls.as_ref(), &self.login)?;
        nodes.push(node.clone());
        Ok(node)
    }

    /// Every known node, the most promising first.
    pub(crate) fn candidates(&self) -> Result<Vec<Arc<Node>>, Error> {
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

    pub(crate) fn prefer(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.lock();
        if let Some(place) = nodes.iter().position(|known| Arc::ptr_eq(known, node)) {
            nodes[..=place].rotate_right(1);
        }
    }

    pub(crate) fn demote(&self, node: &Arc<Node>) {
        self.nodes
            .lock()
            .sort_by_key(|known| Arc::ptr_eq(known, node));
    }

    /// Makes a call that is safe to repeat, until a node answers it, refuses it for good, or the timeout passes.
    pub(crate) async fn ask<T, F>(&self, call: impl Fn(Arc<Node>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.ask_among(self.candidates()?, self.timeout, call).await
    }

    /// [`ask`](Self::ask), of these nodes in turn. A silent one is not given up on, but does not delay the others.
    pub(crate) async fn ask_among<T, F>(
        &self,
        nodes: Vec<Arc<Node>>,
        timeout: Duration,
        call: impl Fn(Arc<Node>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let started = Instant::now();
        let mut idle: VecDeque<_> = nodes.iter().map(|node| (node.clone(), started)).collect();
        let mut calls = FuturesUnordered::new();
        let (mut next_call, mut failure, mut warned) = (started, None, false);
        loop {
            let due = idle.front().map(|(_, rested)| next_call.max(*rested));
            tokio::select! {
                biased;
                Some((node, result)) = calls.next() => {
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
                    let pause = (started.elapsed() / 4).clamp(RETRY_PAUSE, PATIENCE);
                    idle.push_back((node, next_call + pause));
                }
                () = sleep_until(started + timeout) => {
                    let addresses: Vec<_> = nodes.iter().map(|node| node.address.as_str()).collect();
                    let silence = || Error::unreachable(&addresses.join(" or "), "no answer came");
                    return Err(failure.unwrap_or_else(silence).with_doubt(false).after(timeout));
                }
                () = sleep_until(due.unwrap_or(started)), if due.is_some() => {
                    let (node, _) = idle.pop_front().expect("a call is due only while a node is idle");
                    let answer = call(node.clone());
                    calls.push(async move { (node, answer.await) });
                    next_call = Instant::now() + PATIENCE;
                }
            }
        }
    }
}
