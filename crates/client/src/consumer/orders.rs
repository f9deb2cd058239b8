//! What a consumer must have done in order, and must repeat on a new stream until it is answered.

use std::collections::{HashSet, VecDeque};

use millrace_proto::v1;
use tokio::sync::oneshot;

use crate::{Error, TopicPartition};

pub type Answer = oneshot::Sender<Result<(), Error>>;

pub enum Order {
    /// One that the consumer makes by itself has nobody to answer.
    Commit(Vec<v1::GroupOffset>, Option<Answer>),
    Release(Vec<TopicPartition>),
    Leave,
}

#[derive(Default)]
pub struct Orders {
    queue: VecDeque<Order>,
    /// The first has been sent on this stream.
    is_sent: bool,
    /// It was sent on an earlier one, and not answered.
    in_doubt: bool,
    /// It has lost a partition since it was sent.
    is_trimmed: bool,
}

impl Orders {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, order: Order) {
        // Commits that the application has stopped waiting for must not pile up while no node answers.
        let mut is_first = true;
        self.queue.retain(|order| {
            let is_abandoned =
                matches!(order, Order::Commit(_, Some(answer)) if answer.is_closed());
            std::mem::take(&mut is_first) || !is_abandoned
        });
        self.queue.push_back(order);
    }

    /// The next order to send, once the one before is answered. A release has no answer, so it is done at once.
    pub fn next(&mut self) -> Option<Order> {
        let next = match self.queue.front().filter(|_| !self.is_sent)? {
            Order::Release(_) => return self.queue.pop_front(),
            Order::Commit(offsets, _) => Order::Commit(offsets.clone(), None),
            Order::Leave => Order::Leave,
        };
        (self.is_sent, self.is_trimmed) = (true, false);
        Some(next)
    }

    pub fn has_sent_leave(&self) -> bool {
        self.is_sent && matches!(self.queue.front(), Some(Order::Leave))
    }

    /// The partitions that a waiting commit names.
    pub fn committing(&self) -> HashSet<&v1::TopicPartition> {
        let offsets = self.queue.iter().flat_map(|order| match order {
            Order::Commit(offsets, _) => &offsets[..],
            Order::Release(_) | Order::Leave => &[],
        });
        offsets.flat_map(|offset| &offset.partition).collect()
    }

    /// Takes in the answer to the commit that was sent. It returns the offsets stored, or a refusal that nobody awaits.
    pub fn committed(&mut self, outcome: Result<(), Error>) -> Result<Vec<v1::GroupOffset>, Error> {
        let is_commit = |order: &mut Order| matches!(order, Order::Commit(..));
        if let Err(error) = &outcome {
            let is_own = matches!(self.queue.front(), Some(Order::Commit(_, None)));
            if error.is_retriable() || (is_own && self.is_trimmed) {
                self.in_doubt |= error.outcome_unknown();
                self.is_sent = false;
                return Ok(Vec::new());
            }
        }
        let Some(Order::Commit(offsets, answer)) = self.queue.pop_front_if(is_commit) else {
            return Ok(Vec::new());
        };
        let in_doubt = std::mem::take(&mut self.in_doubt);
        self.is_sent = false;
        let Some(answer) = answer else {
            return outcome.map(|()| offsets);
        };
        let stored = if outcome.is_ok() { offsets } else { Vec::new() };
        _ = answer.send(outcome.map_err(|error| error.with_doubt(in_doubt)));
        Ok(stored)
    }

    /// Takes a lost partition out of the consumer's own commits, or they would be refused whole.
    pub fn forget(&mut self, lost: &v1::TopicPartition) {
        for order in &mut self.queue {
            if let Order::Commit(offsets, None) = order {
                offsets.retain(|offset| offset.partition.as_ref() != Some(lost));
                self.is_trimmed = true;
            }
        }
    }

    /// The stream has ended, and what was sent on it may have been carried out.
    pub fn detach(&mut self) {
        self.in_doubt |= std::mem::take(&mut self.is_sent);
    }

    /// Fails them all. A node that fences a stream has answered every commit on it that it carried out.
    pub fn fail(&mut self, cause: &Error) {
        let Self {
            queue,
            mut in_doubt,
            ..
        } = std::mem::take(self);
        for order in queue {
            let error = cause.clone().with_doubt(std::mem::take(&mut in_doubt));
            if let Order::Commit(_, Some(answer)) = order {
                _ = answer.send(Err(error));
            }
        }
    }
}
