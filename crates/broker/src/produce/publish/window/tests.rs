use bytes::Bytes;
use fastrand::Rng;
use millrace_record::MAX_BATCH_BYTES;

use super::super::resumption::Resumption;
use super::*;

const PRODUCER: i64 = 8;

/// Partitions as far as a stream can tell, and the order in which they have stored records.
#[derive(Default)]
struct Topic {
    /// The count of partitions in each layout epoch.
    layouts: Vec<u32>,
    ranges: HashMap<u32, Vec<StreamRange>>,
    log: Vec<Record>,
}

enum Answer {
    Stored,
    Overlap(StreamRange),
    Sealed,
}

impl Topic {
    fn with(partitions: u32) -> Self {
        Self {
            layouts: vec![partitions],
            ..Self::default()
        }
    }

    fn counts(&self) -> Counts {
        let (&present, earlier) = self.layouts.split_last().unwrap();
        let earlier = earlier.iter().copied().collect();
        Counts { present, earlier }
    }

    fn append(&mut self, epoch: usize, parcel: &Parcel) -> Answer {
        let sent = parcel.range;
        let ranges = self.ranges.entry(parcel.partition).or_default();
        let mut known = ranges.iter_mut();
        match known.find(|it| it.partition_count == sent.partition_count) {
            _ if epoch < self.layouts.len() => return Answer::Sealed,
            Some(stored) if sent.first <= stored.last => return Answer::Overlap(*stored),
            Some(stored) => {
                (stored.last, stored.last_fingerprint) = (sent.last, sent.last_fingerprint);
            }
            None => ranges.push(sent),
        }
        let records = parcel.batch.records(MAX_BATCH_BYTES).unwrap();
        self.log.extend(records.map(|it| it.unwrap().1));
        Answer::Stored
    }
}

/// One call, on a node that may not have heard of the latest resize.
struct Call {
    window: Window,
    epoch: usize,
    in_flight: Vec<Parcel>,
}

impl Call {
    fn open(topic: &Topic, start: u64) -> Self {
        Self {
            window: Window::new(PRODUCER, start, topic.counts()),
            epoch: topic.layouts.len(),
            in_flight: Vec::new(),
        }
    }

    fn dispatch(&mut self, topic: &Topic, max_bytes: usize) -> Result<(), Error> {
        for partition in self.window.unasked() {
            let stored = topic.ranges.get(&partition).cloned();
            self.window.hear(partition, stored.unwrap_or_default());
        }
        self.window.route()?;
        let parcels = std::iter::from_fn(|| self.window.next_parcel(max_bytes));
        self.in_flight.extend(parcels);
        Ok(())
    }

    /// Returns the batches that the call has given up on, which may yet arrive.
    fn deliver(&mut self, topic: &mut Topic, index: usize) -> Result<Vec<Parcel>, Error> {
        let parcel = self.in_flight.swap_remove(index);
        match topic.append(self.epoch, &parcel) {
            Answer::Stored => self.window.note_stored(parcel.partition),
            Answer::Overlap(stored) => self.window.note_overlap(parcel.partition, stored)?,
            Answer::Sealed => {
                self.epoch = topic.layouts.len();
                self.window.resize(topic.counts());
                return Ok(std::mem::take(&mut self.in_flight));
            }
        }
        Ok(Vec::new())
    }

    fn finish(&mut self, topic: &mut Topic) -> Result<(), Error> {
        self.dispatch(topic, 400)?;
        while !self.window.is_empty() {
            self.deliver(topic, 0)?;
            self.dispatch(topic, 400)?;
        }
        Ok(())
    }
}

fn record(key: Option<u64>, value: impl ToString) -> Record {
    Record {
        key: key.map(|it| Bytes::from(it.to_string())),
        value: Some(value.to_string().into()),
        ..Record::default()
    }
}

fn number_of(record: &Record) -> u64 {
    let value = record.value.as_deref().unwrap();
    str::from_utf8(value).unwrap().parse().unwrap()
}

#[test]
fn lost_answers_late_batches_abandoned_calls_and_resizes_leave_each_record_once_and_in_order() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let mut key = || (rng.u8(..5) > 0).then(|| rng.u64(..12));
        let records = Vec::from_iter((0..600).map(|number| record(key(), number)));
        let mut topic = Topic::with(rng.u32(1..5));
        // The client listens to the last. The others go on with whatever they were sent.
        let mut calls = vec![Call::open(&topic, 0)];
        let mut late = Vec::<(usize, Parcel)>::new();
        let mut acknowledged = 0;
        for _ in 0..500 {
            let last = calls.len() - 1;
            let index = if rng.bool() { last } else { rng.usize(..=last) };
            let call = &mut calls[index];
            let epoch = call.epoch;
            match rng.u8(..100) {
                ..25 => {
                    let rest = records[call.window.end() as usize..].iter();
                    call.window
                        .push(rest.take(rng.usize(1..30)).cloned().collect());
                }
                25..75 if !call.in_flight.is_empty() => {
                    let given_up = call.deliver(&mut topic, rng.usize(..call.in_flight.len()));
                    late.extend(given_up.unwrap().into_iter().map(|it| (epoch, it)));
                }
                75..83 if !call.in_flight.is_empty() => {
                    let parcel = call.in_flight.swap_remove(0);
                    call.window.release(parcel.partition);
                    late.push((epoch, parcel));
                }
                83..91 if !late.is_empty() => {
                    let (epoch, parcel) = late.swap_remove(rng.usize(..late.len()));
                    topic.append(epoch, &parcel);
                }
                91..95 => acknowledged = calls[last].window.acknowledged(),
                95..98 => calls.push(Call::open(&topic, acknowledged)),
                98.. => topic.layouts.push(rng.u32(1..5)),
                _ => {}
            }
            calls[index].dispatch(&topic, rng.usize(60..400)).unwrap();
            let is_stored = |number| topic.log.iter().any(|it| number_of(it) == number);
            let last_acknowledged = calls[index].window.acknowledged().checked_sub(1);
            assert!(last_acknowledged.is_none_or(is_stored), "seed {seed}");
        }
        let mut call = Call::open(&topic, acknowledged);
        call.window.push(records[acknowledged as usize..].to_vec());
        call.finish(&mut topic).unwrap();
        for (epoch, parcel) in late {
            topic.append(epoch, &parcel);
        }
        let mut stored = topic.log;
        let mut latest = HashMap::new();
        for record in stored.iter().filter(|it| it.key.is_some()) {
            let before = latest.insert(&record.key, number_of(record));
            assert!(before < Some(number_of(record)), "seed {seed}");
        }
        stored.sort_by_key(number_of);
        assert_eq!(stored, records, "seed {seed}");
    }
}

#[test]
fn a_producer_that_has_lost_count_is_refused_before_any_record_is_acknowledged() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut topic = Topic::with(rng.u32(1..9));
        let mut make = |name: &str| {
            let count = rng.u64(1..40);
            Vec::from_iter((0..count).map(|it| record(Some(rng.u64(..20)), format!("{name}{it}"))))
        };
        let (old, new) = (make("old"), make("new"));
        let mut call = Call::open(&topic, 0);
        call.window.push(old.clone());
        call.finish(&mut topic).unwrap();
        let stored = Vec::from_iter(topic.ranges.into_values().flatten());
        let start = rng.usize(..old.len());
        let proves = |records| {
            let mut resumption = Resumption::new(start as u64, &stored);
            resumption.check(start as u64, records).is_ok() && resumption.is_proven()
        };
        assert!(proves(&old[start..]), "seed {seed}");
        assert!(!proves(&new), "seed {seed}");
        assert!(!proves(&old[start..old.len() - 1]), "seed {seed}");
    }
}
