//! The commands and questions that a transactional id's shard takes.

use std::time::Duration;

use millrace_cluster::Feature;
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{self, Outcome, Refusal, command, question};
use millrace_error::{Error, ErrorKind};
use millrace_groups::{Failure, Route, Shards, check_label};

use crate::Open;

/// How long a producer waits for its last transaction's markers.
pub const MARKER_WAIT: Duration = Duration::from_secs(1);

/// The way to one transactional id.
pub struct IdRoute<'a>(pub Route<'a>);

impl<'a> IdRoute<'a> {
    pub async fn new(shards: &'a Shards, id: &'a str) -> Result<Self, Error> {
        check_label("transactional id", id)?;
        shards.route(id).await.map(Self)
    }

    pub async fn step(
        &self,
        step: Step,
        fresh_id: i64,
        from_kafka: bool,
    ) -> Result<Outcome, Error> {
        let transact = wire::Transact {
            time_ms: self.0.stamp().await?,
            fresh_id,
            from_kafka: from_kafka && self.0.shards.metadata.supports(Feature::Level4),
            step: Some(step),
        };
        let submitted = self.0.submit(command::Kind::Transact(transact)).await;
        submitted.map_err(|failure| failure.explain(self.0.group))
    }

    /// Waits for the last transaction's markers, and returns the open transaction if that has all that `enlist` names.
    pub async fn settle(
        &self,
        wait: Duration,
        enlist: Option<wire::Enlist>,
    ) -> Result<Option<Open>, Error> {
        let settle = wire::Settle {
            wait_ms: wait.as_millis() as u32,
            enlist,
        };
        let mut reply = self.0.ask(question::Kind::Settle(settle)).await?;
        match reply.refusal() {
            Refusal::None => {
                let id = reply.transactional_ids.pop_first();
                let history = id.and_then(|(_, id)| id.history).unwrap_or_default();
                let serial = Some(reply.serial).filter(|&serial| serial > 0);
                Ok(serial.map(|serial| Open { serial, history }))
            }
            refusal => Err(Failure::Refused(refusal).explain(self.0.group)),
        }
    }

    /// Returns the serial of the open transaction.
    pub async fn enlist(&self, enlist: wire::Enlist, from_kafka: bool) -> Result<u64, Error> {
        match self.step(Step::Enlist(enlist), 0, from_kafka).await {
            // No record or offset has been stored yet, and a marker where nothing was stored does no harm.
            Err(doubt) if doubt.kind == ErrorKind::NotConfirmed => {
                Err(Error::unavailable(doubt.message))
            }
            enlisted => Ok(enlisted?.serial),
        }
    }

    /// The open transaction, which must have all that `enlist` names.
    pub async fn declared(&self, mut enlist: wire::Enlist) -> Result<Open, Error> {
        enlist.only_checks = true;
        if let Some(open) = self.settle(MARKER_WAIT, Some(enlist.clone())).await? {
            return Ok(open);
        }
        // The coordinator's refusal says why no such transaction is open.
        self.enlist(enlist, true).await?;
        let message = "the transaction has only just opened; try again";
        Err(Error::unavailable(message))
    }

    /// Like `enlist`, with no command if the transaction has all that `enlist` names.
    pub async fn join(&self, enlist: wire::Enlist, from_kafka: bool) -> Result<u64, Error> {
        match self.settle(MARKER_WAIT, Some(enlist.clone())).await? {
            Some(open) => Ok(open.serial),
            None => self.enlist(enlist, from_kafka).await,
        }
    }
}
