//! Handles the batches that a seal has refused. Plain records are routed again here, so a thin client sees nothing.
//!
//! A producer's request may be a repeat, so each attempt must bring each partition the same batch. So the request
//! goes through the eras one at a time, and leaves an era only once the outcome of every batch there is known.

use std::sync::Arc;

use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind};
use millrace_partition::Chooser;
use millrace_record::{Batch, MAX_BATCH_BYTES};

use super::attempt::{Attempt, SealedBatch, may_enter_draining, takes_no_writes};
use super::ordering::QueuePlace;
use super::{Appender, BATCH_OVERHEAD_BYTES, BatchResult, WriteOptions};
use crate::Records;

impl Attempt {
    fn give_up(&mut self, why: impl Fn(u32) -> Error) {
        for refusal in self.refused.drain(..) {
            let refused = &mut self.results[refusal.place];
            refused.result = Err(why(refused.partition));
        }
    }

    /// The failure of a batch that no seal has refused.
    fn other_failure(&self) -> Option<&Error> {
        let find_refused = |place| self.refused.binary_search_by_key(&place, |it| it.place);
        let results = self.results.iter().enumerate();
        let others = results.filter(|(place, _)| find_refused(*place).is_err());
        let failures = others.filter_map(|(_, it)| it.result.as_ref().err());
        failures.min_by_key(|it| it.is_retriable())
    }

    /// The refused records in their request's order, and the index of each there.
    fn unpack(&self) -> Result<(Vec<u32>, Vec<millrace_record::Record>), Error> {
        let mut all = Vec::new();
        for refusal in &self.refused {
            let records = Batch::from_trusted(refusal.batch.clone())?.records(MAX_BATCH_BYTES)?;
            let indexes = &self.results[refusal.place].record_indexes;
            for (&index, record) in indexes.iter().zip(records) {
                all.push((index, record?.1));
            }
        }
        all.sort_by_key(|(index, _)| *index);
        Ok(all.into_iter().unzip())
    }
}

impl Appender {
    /// The results of a write whose first attempt has met a seal. Leaves `topic` at the latest layout.
    pub(super) async fn reroute(
        self: &Arc<Self>,
        topic: &mut Arc<Topic>,
        mut layout_epoch: u32,
        mut attempt: Attempt,
        options: &WriteOptions,
        turn: Option<&QueuePlace>,
    ) -> Vec<BatchResult> {
        let mut results = Vec::new();
        while !attempt.refused.is_empty() {
            let next = self.next_attempt(topic, &mut layout_epoch, &attempt, options, turn);
            let next = match next.await {
                Ok(next) => next,
                Err(error) => {
                    let is_draining = |partition| {
                        options.chooser != Chooser::Layout
                            && !may_enter_draining(options)
                            && partition >= topic.partition_count()
                    };
                    attempt.give_up(|partition| match is_draining(partition) {
                        true => takes_no_writes(topic, topic.layout_epoch()),
                        false => error.clone(),
                    });
                    break;
                }
            };
            let mut places = attempt.refused.iter().map(|it| it.place).peekable();
            let all = attempt.results.into_iter().enumerate();
            let settled = all.filter(|(place, _)| places.next_if_eq(place).is_none());
            results.extend(settled.map(|(_, result)| result));
            attempt = next;
        }
        results.append(&mut attempt.results);
        if options.is_plain() {
            results.sort_by_key(|it| it.partition);
        }
        results
    }

    /// After an error, this attempt has stored nothing.
    async fn next_attempt(
        self: &Arc<Self>,
        topic: &mut Arc<Topic>,
        layout_epoch: &mut u32,
        last: &Attempt,
        options: &WriteOptions,
        turn: Option<&QueuePlace>,
    ) -> Result<Attempt, Error> {
        let cost = |refused: &SealedBatch| refused.batch.len() + BATCH_OVERHEAD_BYTES;
        let waiting = self.budget.queue(last.refused.iter().map(cost).sum())?;
        let seal = last.refused.iter().map(|it| it.seal).max().unwrap_or(0);
        let stall = turn.map(QueuePlace::stall);
        *topic = self.layouts.await_layout(topic, seal).await?;
        drop(stall);
        let end_of_era = topic.era(*layout_epoch).1;
        if options.chooser != Chooser::Layout
            || !options.is_plain() && end_of_era == topic.layout_epoch()
        {
            return Err(Error::unavailable("the topic was being resized; try again"));
        }
        if !options.is_plain() {
            let message = format!(
                "the topic has been resized since layout epoch {layout_epoch}; route these records again, by epoch {}",
                topic.layout_epoch()
            );
            return Err(Error::new(ErrorKind::LayoutChanged, message));
        }
        if let Some(failure) = last.other_failure().filter(|_| options.producer.is_some()) {
            let kind = match failure.is_retriable() {
                true => ErrorKind::Unavailable,
                false => failure.kind,
            };
            let message = format!(
                "the topic has been resized, and another partition's share has failed: {failure}"
            );
            return Err(Error::new(kind, message));
        }
        *layout_epoch = match options.producer {
            None => topic.layout_epoch(),
            Some(_) if end_of_era > *layout_epoch => end_of_era,
            Some(_) => topic.era(*layout_epoch + 1).1,
        };
        let (indexes, records) = last.unpack()?;
        let plain = Records {
            records,
            partition: None,
            producer: options.producer,
            // Only the first attempt's value counts, and `options` has that value.
            has_own_timestamps: false,
        };
        let mut parts = self.pack(topic, *layout_epoch, plain, options).await?;
        for index in parts.iter_mut().flat_map(|it| &mut it.record_indexes) {
            *index = indexes[*index as usize];
        }
        let placing = self.place(topic, *layout_epoch, parts, options, turn);
        let placed = placing.await?;
        drop(waiting);
        Ok(placed.await)
    }
}
