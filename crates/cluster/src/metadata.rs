//! This node's way to the metadata: reads of a stated freshness, and commands, whose meaning only `state` knows.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_error::{Error, ErrorKind};
use millrace_replication::{Command, GroupError, Replication};
use prost::Message;
use tokio::sync::SetOnce;

use crate::Logins;
use crate::local_node::LocalNode;
use crate::names::{check_name, nearest, no_topic};
use crate::router::{Deadline, LEADER_WAIT, LeaderRouter, Repeat};
use crate::split::Split;
use crate::state::GROUP;
use crate::wire::{self, MetadataRefusal, Outcome, command};
use crate::{Catalog, Feature, Topic};

/// How many topics on each side of a missing name are looked at, for the one that may have been meant.
const NEIGHBOURS: usize = 100;

/// How up to date a read of the metadata must be, from the cheapest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// This node's copy as it stands.
    Local,
    /// Like `Local`, unless the node has been paused or cut off since a leader confirmed its copy. Then like `Latest`.
    Trusted,
    /// Like `Current`, but while the metadata has no leader, like `Local`.
    Latest,
    /// Linearizable, through a ReadIndex: with every change that was acknowledged before the read.
    Current,
}

/// Reads and changes the metadata.
pub struct MetadataClient {
    pub(crate) router: Arc<LeaderRouter>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) node: LocalNode,
    pub(crate) split: Split,
    /// Set once the node is a member.
    pub(crate) replica: SetOnce<Arc<Catalog>>,
}

impl MetadataClient {
    /// Resolves once the node is a member of a cluster.
    pub async fn joined(&self) -> &Catalog {
        self.replica.wait().await
    }

    /// The cluster's id. Empty until the cluster is founded.
    pub fn cluster_id(&self) -> &str {
        self.node.cluster_id()
    }

    /// This node's copy of the metadata, once the copy is as fresh as asked.
    pub async fn catalog(&self, freshness: Freshness) -> Result<&Catalog, Error> {
        let catalog = match self.replica.get() {
            Some(catalog) => catalog,
            None => {
                let joined = tokio::time::timeout(LEADER_WAIT, self.joined()).await;
                joined.map_err(|_| Error::unavailable(self.node.why_unjoined()))?
            }
        };
        if self.has_at_hand(freshness) {
            return Ok(catalog);
        }
        let asked = boot_time::Instant::now();
        let catching_up = self.call(catalog, || self.replication.catch_up(GROUP));
        match Box::pin(catching_up).await {
            Ok(()) => self.router.presence.lock().confirm(asked),
            Err(error) if freshness == Freshness::Current => return Err(error),
            Err(_) => {}
        }
        Ok(catalog)
    }

    /// A `Trusted` copy if that passes `will_do`, and otherwise the `Latest`.
    pub async fn catalog_that(
        &self,
        will_do: impl Fn(&Catalog) -> bool,
    ) -> Result<&Catalog, Error> {
        match will_do(self.catalog(Freshness::Local).await?) {
            true => self.catalog(Freshness::Trusted).await,
            false => self.catalog(Freshness::Latest).await,
        }
    }

    /// A topic, as fresh as asked. Only a `Current` copy can show that the topic does not exist.
    pub async fn topic(&self, name: &str, freshness: Freshness) -> Result<Arc<Topic>, Error> {
        self.topic_that(name, freshness, |_| true).await
    }

    /// Like [`topic`](Self::topic), but a topic that fails `will_do` is read again from a `Current` copy.
    pub async fn topic_that(
        &self,
        name: &str,
        freshness: Freshness,
        will_do: impl Fn(&Topic) -> bool,
    ) -> Result<Arc<Topic>, Error> {
        let known = || self.replica.get()?.topic(name).filter(|it| will_do(it));
        if let Some(topic) = known().filter(|_| self.has_at_hand(freshness)) {
            return Ok(topic);
        }
        check_name(name)?;
        let state = match self.catalog(Freshness::Current).await {
            Ok(catalog) => catalog.state.read(),
            Err(error) if freshness == Freshness::Current => return Err(error),
            Err(error) => return known().ok_or(error),
        };
        state.topics.get(name).cloned().ok_or_else(|| {
            let neighbours = |range| state.topics.range::<str, _>(range).map(|(name, _)| &**name);
            let before = neighbours((Unbounded, Excluded(name)))
                .rev()
                .take(NEIGHBOURS);
            let after = neighbours((Excluded(name), Unbounded)).take(NEIGHBOURS);
            let advice = match self.suggest(name, before.chain(after)) {
                Some(other) => format!("did you mean {other:?}?"),
                None => format!("create it with `millrace topic create {name}`"),
            };
            no_topic(name, &advice)
        })
    }

    fn has_at_hand(&self, freshness: Freshness) -> bool {
        let presence = &self.router.presence;
        let is_trusted = || presence.lock().is_trusted(boot_time::Instant::now());
        freshness == Freshness::Local || freshness == Freshness::Trusted && is_trusted()
    }

    /// The one of `others` that a missing name may have been meant for.
    pub fn suggest<'a>(
        &self,
        name: &str,
        others: impl Iterator<Item = &'a str>,
    ) -> Option<&'a str> {
        // With logins, the caller may have no right to know a similar name.
        let may_suggest = self.node.settings.logins != Logins::On;
        may_suggest.then(|| nearest(name, others))?
    }

    /// Whether this node knows that every node has a feature.
    pub fn supports(&self, feature: Feature) -> bool {
        let catalog = self.replica.get();
        catalog.is_some_and(|it| it.state.read().supports(feature))
    }

    /// Refuses a feature that some node may lack.
    pub async fn require(&self, feature: Feature) -> Result<(), Error> {
        if !self.supports(feature) {
            self.catalog(Freshness::Current).await?;
        }
        let lack = "not every node has said that it runs this release; upgrade and start them all";
        let supported = self.supports(feature).then_some(());
        supported.ok_or_else(|| Error::unavailable(lack))
    }

    /// Whether this node leads the metadata, and so is the cluster's controller.
    pub fn is_controller(&self) -> bool {
        let catalog = self.replica.get();
        catalog.is_some_and(|it| self.router.leads(&it.plan()))
    }

    /// Refuses a write if this node is on the side of a split cluster that gives way.
    pub fn check_writes(&self) -> Result<(), Error> {
        let checked = self.split.check_outvoted(Duration::ZERO);
        checked.map_err(Error::unavailable)
    }

    /// Commits a command, and returns its outcome and its index.
    pub(crate) async fn propose(&self, kind: command::Kind) -> Result<(Outcome, u64), Error> {
        self.check_writes()?;
        let command = Command {
            head: wire::Command { kind: Some(kind) }.encode_to_vec().into(),
            ..Command::default()
        };
        let catalog = self.catalog(Freshness::Local).await?;
        let propose = || self.replication.propose(GROUP, command.clone());
        let answer = self.call(catalog, propose).await?;
        let outcome = Outcome::decode(answer.body).map_err(|_| unconfirmed())?;
        Ok((outcome, answer.index))
    }

    /// Commits a command, and lets every live node apply it.
    pub(crate) async fn change(&self, command: command::Kind) -> Result<MetadataRefusal, Error> {
        let (outcome, index) = self.propose(command).await?;
        let plan = self.joined().await.plan();
        self.replication.spread(&plan, index).await;
        Ok(outcome.refusal())
    }

    async fn call<T, F>(&self, catalog: &Catalog, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, GroupError>>,
    {
        let plan = catalog.plan();
        let deadline = Deadline::Election(Some(Instant::now()));
        let router = &self.router;
        let called = router.call(&plan, Repeat::IfUnled, deadline, |_| attempt());
        called.await.map_err(|error| match error.kind {
            ErrorKind::NotConfirmed => unconfirmed(),
            ErrorKind::Unavailable => error.context("the cluster's metadata is unavailable"),
            _ => error.context("the cluster's metadata"),
        })
    }
}

/// The error for a change to the metadata whose outcome is unknown.
pub fn unconfirmed() -> Error {
    Error::unconfirmed("see `millrace cluster status`, then look before repeating it")
}
