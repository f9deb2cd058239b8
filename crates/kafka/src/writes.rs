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
    /// Why the node has refused a write for lack of memory budget.
    pub overload: Option<Error>,
}

impl Writes {
    /// Notes a batch's outcome. `UnknownProducerId` becomes `OutOfOrderSequenceNumber` if the batch before has failed.
    ///
    /// A client starts a new epoch after the first code, but sends its batches again in order after the second.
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
