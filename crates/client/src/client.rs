//! The entry point: it configures a `NodePool`, and hands it to producers, consumers and readers.

use std::time::Duration;

use crate::node::endpoint;
use crate::pool::{LONGEST_TIMEOUT, NodePool};
use crate::security::Login;
use crate::{
    Admin, CommitMode, Consumer, ConsumerOptions, Error, Isolation, Pipeline, Producer,
    ProducerOptions, Reader, StartAt, Tls, TopicReader, TransactionOptions, TransactionalProducer,
};

/// A handle on one cluster. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    pool: NodePool,
}

impl Client {
    /// A client for the cluster at these `HOST:PORT` addresses. Any one live node will do: the rest are learned.
    ///
    /// It connects on first use, so a bad address is reported by the first call.
    pub fn new(servers: impl IntoIterator<Item = impl ToString>) -> Self {
        let servers = servers.into_iter().map(|server| server.to_string());
        let pool = NodePool::new(servers.collect());
        Self { pool }
    }

    /// Bounds each request together with its retries, never a whole stream. 30 s by default, and a year at most.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.pool.timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// What its readers and consumers see of transactions, and where partitions end. Only what is committed, by default.
    pub fn with_isolation(mut self, isolation: Isolation) -> Self {
        self.pool.isolation = isolation;
        self
    }

    /// Connects with TLS, to every node. By default it does not. The result shares no connection with earlier clones.
    pub fn with_tls(mut self, tls: Tls) -> Self {
        self.pool.change_security().tls = Some(tls);
        self
    }

    /// Logs in as this user. The password goes with every call, so beyond loopback it needs [TLS](Self::with_tls) or
    /// [consent](Self::with_plaintext_passwords).
    ///
    /// A wrong password fails a call with [`Unauthenticated`](crate::ErrorCode::Unauthenticated). The result shares no
    /// connection with earlier clones.
    pub fn with_login(mut self, user: &str, password: &str) -> Self {
        self.pool.change_security().login = Login::new(user, password);
        self
    }

    /// Lets passwords go to other hosts without TLS, on a network that you trust.
    ///
    /// By default a call that would send a password in the clear fails with
    /// [`InvalidRequest`](crate::ErrorCode::InvalidRequest), before anything is sent.
    pub fn with_plaintext_passwords(mut self) -> Self {
        self.pool.change_security().allows_plaintext_passwords = true;
        self
    }

    /// Whether this client would send a password to the node at `address`: over TLS, on loopback, or with consent.
    pub fn may_send_password_to(&self, address: &str) -> bool {
        self.pool.security.may_send_password_to(address)
    }

    /// Checks that `address` has the form `HOST:PORT`, without looking it up or connecting.
    pub fn check_address(address: &str) -> Result<(), Error> {
        endpoint(address, None).map(drop)
    }

    /// Manages topics, groups and users, and reports on the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.pool.clone())
    }

    /// Starts a producer for `topic`, which must exist.
    pub async fn producer(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        Producer::start(&self.pool, topic, options, None).await
    }

    /// Takes over `transactional_id`: any other producer with it is fenced, and its open transaction is aborted.
    ///
    /// Give each process an id of its own, and the same one after a restart.
    pub async fn transactional_producer(
        &self,
        transactional_id: &str,
        options: TransactionOptions,
    ) -> Result<TransactionalProducer, Error> {
        TransactionalProducer::start(&self.pool, transactional_id, options).await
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
        let options = options.commit_mode(CommitMode::Manual);
        let consumer = self.consumer(group, topics, options).await?;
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
        Consumer::join(&self.pool, group, topics, options).await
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
        Reader::open(&self.pool, topic, partition, start).await
    }

    /// Starts reading every partition of `topic` from `start`, and any that is added later from its first record.
    ///
    /// [`StartAt::End`] is the end as it stands during this call, so it needs a leader for every partition.
    pub async fn topic_reader(&self, topic: &str, start: StartAt) -> Result<TopicReader, Error> {
        TopicReader::open(&self.pool, topic, start).await
    }
}
