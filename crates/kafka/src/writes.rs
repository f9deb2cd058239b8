//! What a connection remembers of its writes.

use std::collections::HashSet;

use kafka_protocol::ResponseError::{OutOfOrderSequenceNumber, UnknownProducerId};
use millrace_broker::Error;
use millrace_record::{Offset, TopicId};

use crate::codes::Refused;

/// The most partitions whose failure a connection remembers.
const MAX_FAILING: usize = 20_000;

/// What a connection remembers of its writes.
#[derive(Default)]
pub struct Writes {
    /// The partitions whose last batch failed.
    failing: HashSet<(TopicId, u32)>,
    /// Why the node has turned one away for lack of room.
    pub overload: Option<Error>,
}

impl Writes {
    /// Tells a producer that the partition does not know from one whose first batch has just failed.
    ///
    /// Clients start a new epoch for the one, and send their batches again in order for the other.
    pub fn note(
        &mut self,
        topic: TopicId,
        partition: u32,
        stored: Result<Offset, Refused>,
    ) -> Result<Offset, Refused> {
        let follows_failure = self.failing.remove(&(topic, partition));
        if stored.is_err() {
            if self.failing.len() >= MAX_FAILING {
                self.failing.clear();
            }
            self.failing.insert((topic, partition));
        }
        stored.map_err(|Refused(code, message)| match code {
            UnknownProducerId if follows_failure => Refused(OutOfOrderSequenceNumber, message),
            code => Refused(code, message),
        })
    }
}
