//! What one replica answers from its own batches.

use std::time::{Duration, Instant};

use millrace_record::{Batch, MAX_BATCH_BYTES, Offset, Record, now_ms};
use millrace_store::StoreError;
use tokio::task::spawn_blocking;

use super::{PartitionReplica, gaps};
use crate::Damage;
use crate::aborts::AbortedSet;
use crate::index::{Row, pick};
use crate::wire::{self, Reply, Summary, question};

/// The most that one read returns or waits, whatever it asks for.
const MAX_READ_BYTES: usize = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(60);

impl PartitionReplica {
    /// Answers from what this replica has applied, or if that is damaged, from another.
    pub(crate) async fn answer(&self, question: Option<question::Kind>) -> Reply {
        let own = self.answer_alone(question).await;
        match own.damage {
            Some(_) => self.borrow_answer(question, own).await,
            None => own,
        }
    }

    pub(super) async fn answer_alone(&self, question: Option<question::Kind>) -> Reply {
        if let Some(question::Kind::Read(read)) = question
            && read.wait_ms > 0
        {
            let mut summary = self.log.summary.subscribe();
            let more =
                summary.wait_for(|summary| !summary.holds_back(read.offset, read.isolation()));
            let wait = MAX_WAIT.min(Duration::from_millis(read.wait_ms.into()));
            drop(tokio::time::timeout(wait, more).await);
        }
        // The pin comes before the look-up of rows. Otherwise:
        //
        // 1. This read finds a row that points into journal file 5.
        // 2. A trim, a compaction or `reclaim` releases the file's last frame, and the store deletes the file.
        // 3. The read finds no frame there, and reports an intact batch as damaged.
        let _pin = self.log.store.pin();
        let mut summary = *self.log.summary.borrow();
        let mut reply = Reply::default();
        let is_copy = matches!(question, Some(question::Kind::Read(read)) if read.for_copy);
        let compacted = || match is_copy {
            true => self.log.compaction.lend(),
            false => self.log.compaction.get(),
        };
        if matches!(question, Some(question::Kind::Read(_))) && !is_copy {
            *self.read_at.lock() = Some(Instant::now());
        }
        reply.clean = compacted().clean;
        let answered = match question {
            Some(question::Kind::Read(read)) => self.read(read, summary, &mut reply).await,
            Some(question::Kind::Timestamp(time)) => self.search(time, summary, &mut reply).await,
            Some(question::Kind::Latest(_)) => match self.latest_timestamp().await {
                Ok(latest) => self.search(latest, summary, &mut reply).await,
                Err(error) => Err(error.into()),
            },
            Some(question::Kind::Term(term)) => {
                let mut end = self.with_state(|state| state.term_end(term));
                // A client that is told of an end before the start would take the log for truncated.
                end.end_offset = end.end_offset.max(summary.start_offset);
                reply.term_end = Some(end);
                Ok(())
            }
            Some(question::Kind::Producer(id)) => {
                reply.producers = self.with_state(|state| state.producers(id).collect());
                Ok(())
            }
            Some(question::Kind::Count(span)) => {
                let open = || {
                    let producers = self.open_transactions().into_iter();
                    producers
                        .filter_map(|it| Some((it.id, it.open?.first_offset)))
                        .collect()
                };
                reply.count = self.log.count(span, &summary, open).await.ok();
                Ok(())
            }
            Some(question::Kind::Discard(_)) | None => Ok(()),
        };
        // The index may have been trimmed during the read, or by a transfer ahead of the state.
        let local_start = self.log.index.local_start().min(summary.end_offset);
        summary.start_offset = summary.start_offset.max(local_start);
        if matches!(question, Some(question::Kind::Read(read)) if read.offset < summary.start_offset)
        {
            return Reply {
                summary: Some(summary),
                ..Reply::default()
            };
        }
        reply.applied_horizon = compacted().applied_horizon;
        reply.summary = Some(summary);
        reply.may_pass = matches!(&answered, Err(Damage::Store(error)) if !error.is_damage());
        let describe = |damage| format!("{damage} on node {}", self.log.store.identity().node);
        reply.damage = answered.err().map(describe);
        reply
    }

    async fn read(
        &self,
        read: wire::Read,
        summary: Summary,
        reply: &mut Reply,
    ) -> Result<(), Damage> {
        let offsets = summary.visible(read.isolation());
        if read.max_bytes == 0 || !offsets.contains(&read.offset) {
            return Ok(());
        }
        let (rows, aborted) = loop {
            let forgotten = self.log.aborts.forgotten();
            let Some(rows) = self.rows_to_read(read, offsets.end).await? else {
                return Ok(());
            };
            if !read.committed && !read.for_copy {
                break (rows, AbortedSet::default());
            }
            let span = read.offset..rows.last().map_or(offsets.end, Row::end);
            let aborted = self.log.aborts.overlapping(span, &summary).await?;
            if self.log.aborts.forgotten() == forgotten {
                break (rows, aborted);
            }
        };
        let loaded = self.log.load(&rows).await;
        if read.for_copy && matches!(loaded, Err(Damage::Offsets(_))) {
            let entry = self.log.store.frames().entry_at(rows[0].location).await;
            reply.damaged_batch = Some(wire::DamagedBatch {
                base_offset: rows[0].base_offset,
                last_offset_delta: rows[0].last_offset_delta,
                max_timestamp: rows[0].max_timestamp,
                time_ms: rows[0].time_ms,
                entry_index: entry.map(|entry| entry.index),
                entry_term: entry.map_or(0, |entry| entry.term),
            });
            reply.aborted = aborted.into_list();
            return loaded.map(drop);
        }
        let mut batches = loaded?;
        if read.for_copy {
            reply.times_ms = Vec::from_iter(rows.iter().map(|row| row.time_ms).take(batches.len()));
            if batches.is_empty() {
                // No record is left from there on, and this takes the copy to the end.
                batches.push(Batch::empty(0).stamped(offsets.end - 1, -1));
                reply.times_ms.push(now_ms());
            }
            reply.batches = batches.into_iter().map(Batch::into_bytes).collect();
            reply.aborted = aborted.into_list();
            return Ok(());
        }
        if gaps::may_end_in_gap(&batches, read.offset, offsets.end) {
            let sifting = spawn_blocking(move || {
                batches.retain(|batch| batch.has_record_from(read.offset));
                batches
            });
            batches = sifting.await.map_err(|_| StoreError::Stopped)?;
        }
        gaps::bridge(&mut batches, offsets.end);
        if let Some(last) = batches.last().filter(|_| read.committed).cloned() {
            batches.retain(|batch| !aborted.covers(batch));
            // This takes the reader past them. librdkafka would take an empty batch for one that is cut short.
            let stamp = last.producer().filter(|_| aborted.covers(&last));
            let marker = stamp.map(|it| Batch::marker(it.id, it.epoch, false));
            batches.extend(marker.map(|it| it.stamped(last.end_offset() - 1, last.leader_epoch())));
        }
        reply.batches = batches.into_iter().map(Batch::into_bytes).collect();
        Ok(())
    }

    /// `None` if the first batch must fit, and does not.
    async fn rows_to_read(
        &self,
        read: wire::Read,
        end: Offset,
    ) -> Result<Option<Vec<Row>>, StoreError> {
        let max_bytes = MAX_READ_BYTES.min(read.max_bytes as usize);
        // A reader who is behind will ask for as much again, and the disk can fetch that meanwhile.
        let ahead = self.log.index.rows(read.offset, end, 2 * max_bytes).await?;
        let is_too_large = |row: &Row| row.bytes() > read.max_bytes.into();
        if read.must_fit && ahead.first().is_some_and(is_too_large) {
            return Ok(None);
        }
        let locations = ahead.iter().map(|row| row.location).collect();
        self.log.store.frames().anticipate(locations);
        Ok(Some(pick(ahead.into_iter(), read.offset, end, max_bytes)))
    }

    async fn latest_timestamp(&self) -> Result<i64, StoreError> {
        // The index counts trimmed records until they are shed.
        self.log.shed().await?;
        self.log.index.latest().await
    }

    /// Puts in `reply` the first record whose timestamp is at least `timestamp`.
    async fn search(
        &self,
        timestamp: i64,
        summary: Summary,
        reply: &mut Reply,
    ) -> Result<(), Damage> {
        let mut offset = summary.start_offset;
        // The first batch may reach the time only with records that have been removed.
        while let Some(row) = self.log.index.first_reaching(timestamp, offset).await?
            && row.base_offset < summary.end_offset
            && let Some(batch) = self.log.load(&[row]).await?.pop()
        {
            let search = spawn_blocking(move || {
                let mut records = batch.records(MAX_BATCH_BYTES)?;
                let is_it = |found: &Result<(Offset, Record), _>| {
                    found.as_ref().map_or(true, |(at, it)| {
                        *at >= offset && it.timestamp >= timestamp && !batch.is_marker()
                    })
                };
                records.find(is_it).transpose()
            });
            if let Some((offset, record)) = search.await.map_err(|_| StoreError::Stopped)?? {
                let timestamp = record.timestamp;
                reply.found = Some(wire::Found { offset, timestamp });
                break;
            }
            offset = row.end();
        }
        Ok(())
    }
}
