//! Moves every unsettled record to the partition that it has after a resize.

use millrace_record::{Batch, Compression, MAX_BATCH_BYTES};

use super::{Buffer, Completion, Delivery, Fate, size_alone};
use crate::Error;

impl Buffer {
    /// Takes up the latest layout. `refused` has all that has left the buffer and is unsettled, in each partition's order.
    ///
    /// A key's records are all in one partition, so they keep their order, and they keep their time limit.
    pub fn reroute(&mut self, topic: &str, mut refused: Vec<(u32, Batch, Completion)>) {
        for (partition, queue) in (0..).zip(&mut self.queues) {
            for unsent in queue.unsent.drain(..) {
                let batch = unsent.builder.finish(Compression::None, None);
                refused.push((partition, batch, unsent.completion));
            }
            (queue.bytes, queue.receipt) = (0, None);
        }
        self.bytes = 0;
        self.take_up_latest();
        for (partition, batch, completion) in refused {
            let deliveries = self.requeue(topic, partition, &batch, &completion);
            _ = completion.resolve.send(Ok(Fate::Moved(deliveries.into())));
        }
        // A flush may be waiting for some of these records, so none may linger.
        self.close_all();
    }

    fn requeue(
        &mut self,
        topic: &str,
        partition: u32,
        batch: &Batch,
        completion: &Completion,
    ) -> Vec<Delivery> {
        let count = self.layout.count;
        let mut runs = completion.pinned.iter().peekable();
        let records = batch
            .records(MAX_BATCH_BYTES)
            .expect("the producer built it");
        let requeue = |(index, record): (u32, Result<_, _>)| {
            let (_, record) = record.expect("the producer built it");
            runs.next_if(|run| run.end == index);
            let is_pinned = runs.peek().is_some_and(|run| run.contains(&index));
            if is_pinned && partition >= count {
                let error = Error::unwritable(topic, partition, count);
                self.failure.get_or_insert_with(|| error.clone());
                return Delivery::failed(partition, error);
            }
            let by_key = self.keyed_partition(&record).filter(|_| !is_pinned);
            let target = by_key.unwrap_or(partition % count);
            let size = size_alone(&record);
            self.append(target, is_pinned, &record, size, || completion.opened)
        };
        (0..).zip(records).map(requeue).collect()
    }
}
