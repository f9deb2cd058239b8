//! What becomes of the batches that a seal has refused. Plain records are routed again here, so a thin client sees nothing.
//!
//! A producer's request may be a repeat, so each attempt must bring each partition the same batch. It therefore goes
//! through the eras one at a time, and leaves one only when it knows what has become of every share there.

use std::sync::Arc;

use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind};
use millrace_partition::Chooser;
use millrace_record::{Batch, MAX_BATCH_BYTES};

use super::attempt::{Attempt, may_enter_draining, takes_no_writes};
use super::ordering::QueuePlace;
use super::{Appender, BATCH_OVERHEAD_BYTES, BatchResult, WriteOptions};
use crate::Records;

impl Attempt {
    fn give_up(mut self, why: impl Fn(u32) -> Error) -> Vec<BatchResult> {
        for refusal in self.refused {
            let refused = &mut self.results[refusal.place];
            refused.result = Err(why(refused.partition));
        }
        self.results
    }

    /// The failure of a share that no seal has refused.
    fn other_failure(&self) -> Option<&Error> {
        let is_refused = |place| {
            self.refused
                .binary_search_by_key(&place, |it| it.place)
                .is_ok()
        };
        let others = self
            .results
            .iter()
            .enumerate()
            .filter(|(place, _)| !is_refused(*place));
        others
            .filter_map(|(_, it)| it.result.as_ref().err())
            .min_by_key(|it| it.is_retriable())
    }

    /// The refused records in their request's order, and the index of each there.
    fn unpack(&self) -> Result<(Vec<u32>, Vec<millrace_record::Record>), Error> {
        let mut all = Vec::new();
        for refusal in &self.refused {
            let records = Batch::from_trusted(refusal.batch.clone())?.records(MAX_BATCH_BYTES)?;
            for (&index, record) in self.results[refusal.place]
                .record_indexes
                .iter()
                .zip(records)
            {
                all.push((index, record?.1));
            }
        }
        all.sort_by_key(|(index, _)| *index);
        Ok(all.into_iter().unzip())
    }
}

impl Appender {
    /// The results of a write whose first round has met a seal. It leaves `topic` at the latest layout.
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
            let next = match self
                .next_attempt(topic, &mut layout_epoch, &attempt, options, turn)
                .await
            {
                Ok(next) => next,
                Err(error) => {
                    let is_draining = |partition| {
                        options.chooser != Chooser::Layout
                            && !may_enter_draining(options)
                            && partition >= topic.partition_count()
                    };
                    let why = |partition| {
                        if is_draining(partition) {
                            takes_no_writes(topic, topic.layout_epoch())
                        } else {
                            error.clone()
                        }
                    };
                    attempt = Attempt {
                        results: attempt.give_up(why),
                        refused: Vec::new(),
                    };
                    break;
                }
            };
            let mut places = attempt.refused.iter().map(|it| it.place).peekable();
            let settled = attempt
                .results
                .into_iter()
                .enumerate()
                .filter(|(place, _)| places.next_if_eq(place).is_none());
            results.extend(settled.map(|(_, result)| result));
            attempt = next;
        }
        results.append(&mut attempt.results);
        if options.is_plain() {
            results.sort_by_key(|it| it.partition);
        }
        results
    }

    /// After an error it has stored nothing.
    async fn next_attempt(
        self: &Arc<Self>,
        topic: &mut Arc<Topic>,
        layout_epoch: &mut u32,
        last: &Attempt,
        options: &WriteOptions,
        turn: Option<&QueuePlace>,
    ) -> Result<Attempt, Error> {
        let waiting = self.budget.queue(
            last.refused
                .iter()
                .map(|it| it.batch.len() + BATCH_OVERHEAD_BYTES)
                .sum(),
        )?;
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
            let kind = if failure.is_retriable() {
                ErrorKind::Unavailable
            } else {
                failure.kind
            };
            return Err(Error::new(
                kind,
                format!(
                    "the topic has been resized, and another partition's share has failed: {failure}"
                ),
            ));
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
            // Only the first round's counts, which `options` has.
            has_own_timestamps: false,
        };
        let mut parts = self.pack(topic, *layout_epoch, plain, options).await?;
        parts
            .iter_mut()
            .flat_map(|it| &mut it.record_indexes)
            .for_each(|it| *it = indexes[*it as usize]);
        let placed = self
            .place(topic, *layout_epoch, parts, options, turn)
            .await?;
        drop(waiting);
        Ok(placed.await)
    }
}
