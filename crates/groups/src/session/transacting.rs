//! Carries out a member's `transact` requests. Those that are waiting together share a transaction.

use std::collections::BTreeMap;
use std::pin::Pin;

use futures_util::FutureExt;
use millrace_error::{Error, ErrorKind};

use super::actor::{Actor, Requests};
use super::messages::{Event, Request, Transact, Transactor};

/// A transaction takes no further request once it has this many, or this many bytes.
const MAX_REQUESTS: usize = 256;
const MAX_BYTES: usize = 8 << 20;

impl Actor<'_> {
    /// Commits `first`, and the requests right behind it. A failure must end the call, or a later request could be
    /// committed over the gap.
    pub async fn transact(
        &mut self,
        first: Transact,
        requests: &mut Requests,
        transactor: &mut dyn Transactor,
    ) -> Result<(), Error> {
        self.admit_transact(&first, transactor).await?;
        let mut bytes = first.memory.bytes();
        let mut admitted = vec![first];
        let mut credit = 0u32;
        let mut refusal = Ok(());
        while admitted.len() < MAX_REQUESTS && bytes < MAX_BYTES && refusal.is_ok() {
            match next_to_share(requests) {
                Some(Request::Credit(more)) => credit = credit.saturating_add(more),
                Some(Request::Transact(next)) => {
                    refusal = self.admit_transact(&next, transactor).await;
                    bytes += next.memory.bytes();
                    admitted.extend(refusal.is_ok().then_some(next));
                }
                _ => break,
            }
        }
        let outputs = admitted.iter_mut().flat_map(|it| it.outputs.drain(..));
        let outputs = outputs.collect();
        let offsets = admitted.iter_mut().flat_map(|it| it.offsets.drain(..));
        let latest = BTreeMap::from_iter(offsets.map(|(it, _)| (self.find(&it.partition), it)));
        transactor
            .commit(outputs, latest.into_values().collect())
            .await?;
        for _ in admitted {
            self.session.tell(Event::Committed(Ok(()))).await;
        }
        refusal?;
        if credit > 0 {
            self.take_credit(credit).await?;
        }
        Ok(())
    }

    /// Refuses a request whose outputs would be a second result of some input, or whose offsets would pass over some input.
    async fn admit_transact(
        &mut self,
        request: &Transact,
        transactor: &dyn Transactor,
    ) -> Result<(), Error> {
        if !self.session.join.held.is_empty() {
            // The last call's last transaction may have committed, so only the group's offsets say where to go on.
            let message = "a member that has joined with `held` cannot `transact`; join without it";
            return Err(Error::invalid(message));
        }
        if request.offsets.is_empty() {
            let message =
                "a `transact` has no offsets; give it the `next` of the records that it comes from";
            return Err(Error::invalid(message));
        }
        transactor.check(&request.outputs)?;
        for (given, previous) in &request.offsets {
            let Some(feeder) = self.feeder(&given.partition) else {
                return Err(self.not_owned(&given.partition).await);
            };
            let offset = given.offset;
            let (kind, message) = if offset <= feeder.processed {
                let message = format!(
                    "a `transact` has the offset {offset}, and the member has got to {} already; give each `transact` the `next` of its records, and send it once and in order",
                    feeder.processed
                );
                (ErrorKind::OutOfOrderSequence, message)
            } else if let Some(previous) = previous.filter(|&it| it > feeder.processed) {
                let message = format!(
                    "a `transact` is for the records from {previous} on, and the member has got only to {}; give the `next` of every `records` event, in order",
                    feeder.processed
                );
                (ErrorKind::OutOfOrderSequence, message)
            } else if offset > feeder.position() {
                let message = format!(
                    "a `transact` has the offset {offset}, and the member has been sent the records only up to {}; give it the `next` of a `records` event",
                    feeder.position()
                );
                (ErrorKind::OffsetOutOfRange, message)
            } else {
                feeder.processed = offset;
                continue;
            };
            let named = &given.partition;
            return Err(Error::new(kind, message).about(&named.topic.name, named.partition));
        }
        Ok(())
    }
}

/// The next request, if it has arrived and need not wait for the transaction's end.
fn next_to_share(requests: &mut Requests) -> Option<Request> {
    let next = Pin::new(requests)
        .next_if(|request| matches!(**request, Ok(Request::Transact(_) | Request::Credit(_))));
    next.now_or_never()??.ok()
}
