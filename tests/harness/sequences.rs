//! Clients that number each key's records and process them in groups, and a check of the order in which that happened.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use millrace_client::{Client, ConsumerOptions, ProducerOptions, Record};
use millrace_proto::v1::{self, produce_result, produce_stream_response};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Api, answer, base_offset, keyed, to_topic};

/// How many keys each writer has, and how many records it writes at a time.
const KEYS: u32 = 23;
const BURST: u32 = 10;
const ATTEMPT_TIME: Duration = Duration::from_secs(2);

/// A key, and which of its records this is.
type Mark = (String, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    /// A group had a key's later record first.
    OutOfOrder,
    StoredTwice,
    RefusedButStored,
    /// A group has not had an acknowledged record.
    Unprocessed,
}

#[derive(Default)]
pub struct Notes {
    pub acknowledged: BTreeSet<Mark>,
    refused: BTreeSet<Mark>,
    /// How many records were given up on.
    pub failures: usize,
    /// Each record's partition and offset.
    places: HashMap<Mark, (u32, u64)>,
    groups: BTreeMap<&'static str, BTreeSet<Mark>>,
    /// How often a group had a record again.
    pub repeats: usize,
    flaws: BTreeMap<Flaw, String>,
}

impl Notes {
    fn process(&mut self, group: &'static str, mark: Mark, place: (u32, u64)) {
        let seen = self.groups.entry(group).or_default();
        let later = seen.range(mark.clone()..=(mark.0.clone(), u32::MAX)).next();
        if later == Some(&mark) {
            self.repeats += 1;
        } else if let Some(later) = later {
            let words = format!(
                "group {group} had {mark:?} at {place:?} after {later:?} at {:?}",
                self.places[later]
            );
            self.flaws.entry(Flaw::OutOfOrder).or_insert(words);
        }
        seen.insert(mark.clone());
        if let Some(other) = self
            .places
            .insert(mark.clone(), place)
            .filter(|&it| it != place)
        {
            self.flaws
                .entry(Flaw::StoredTwice)
                .or_insert(format!("{mark:?} is at {other:?} and at {place:?}"));
        }
    }

    /// The first flaw of each kind. Until the groups have caught up, there is an unprocessed record.
    pub fn flaws(&self) -> BTreeMap<Flaw, String> {
        let mut flaws = self.flaws.clone();
        for (group, seen) in &self.groups {
            let missing = self.acknowledged.difference(seen).next();
            flaws.extend(missing.map(|it| {
                (
                    Flaw::Unprocessed,
                    format!("group {group} has not had {it:?}"),
                )
            }));
            let refused = self.refused.intersection(seen).next();
            flaws.extend(
                refused.map(|it| (Flaw::RefusedButStored, format!("group {group} had {it:?}"))),
            );
        }
        flaws
    }
}

/// What the clients of one topic share.
#[derive(Clone)]
pub struct Sequences {
    topic: &'static str,
    /// Between a writer's bursts.
    pause: Duration,
    pub notes: Arc<Mutex<Notes>>,
    /// Has the writers settle what they have sent, and return.
    pub finish: CancellationToken,
}

impl Sequences {
    pub fn new(topic: &'static str, pause: Duration) -> Self {
        Self {
            topic,
            pause,
            notes: Arc::default(),
            finish: CancellationToken::new(),
        }
    }

    fn bursts(&self, writer: &'static str) -> impl futures_util::Stream<Item = Vec<Mark>> + use<> {
        let pause = self.pause;
        let burst = move |burst: u32| async move {
            sleep(pause).await;
            Vec::from_iter(
                (burst * BURST..)
                    .take(BURST as usize)
                    .map(|it| (format!("{writer} {}", it % KEYS), it / KEYS)),
            )
        };
        futures_util::stream::iter(0..)
            .then(burst)
            .take_until(self.finish.clone().cancelled_owned())
    }

    fn request(&self, marks: &[Mark]) -> v1::ProduceRequest {
        to_topic(
            self.topic,
            marks
                .iter()
                .map(|(key, number)| keyed(key, &number.to_string()))
                .collect(),
        )
    }

    /// The Rust producer, with many records in flight.
    pub async fn write_by_library(self, client: Client, writer: &'static str) {
        let producer = loop {
            match client
                .producer(self.topic, ProducerOptions::default().batch_bytes(200))
                .await
            {
                Ok(producer) => break producer,
                Err(_) => sleep(self.pause).await,
            }
        };
        let marks = self.bursts(writer).flat_map(futures_util::stream::iter);
        let (sent, mut deliveries) = tokio::sync::mpsc::channel(2000);
        let sending = async {
            let (mut marks, sent) = (std::pin::pin!(marks), sent);
            while let Some(mark) = marks.next().await {
                let delivery = producer
                    .send(Record::new(mark.1.to_string()).key(mark.0.clone()))
                    .await
                    .unwrap();
                sent.send((mark, delivery)).await.unwrap();
            }
        };
        let settling = async {
            while let Some((mark, delivery)) = deliveries.recv().await {
                let (outcome, mut notes) = (delivery.await, self.notes.lock());
                notes.failures += usize::from(outcome.is_err());
                match outcome {
                    Ok(_) => _ = notes.acknowledged.insert(mark),
                    Err(error) if error.outcome_unknown() => {}
                    Err(_) => _ = notes.refused.insert(mark),
                }
            }
        };
        tokio::join!(sending, settling);
    }

    /// Numbered requests on generated stubs. Each is sent to any node until all of it is stored, and then once more.
    ///
    /// It gives one up after `patience`, which must end well within the nodes' `resize.grace.ms`.
    pub async fn write_by_calls(self, apis: Vec<Api>, writer: &'static str, patience: Duration) {
        let any_node = || apis[fastrand::usize(..apis.len())].records();
        let id = loop {
            match timeout(
                ATTEMPT_TIME,
                any_node().create_producer(v1::CreateProducerRequest {}),
            )
            .await
            {
                Ok(Ok(created)) => break created.into_inner().producer_id,
                _ => sleep(self.pause).await,
            }
        };
        let mut bursts = std::pin::pin!(self.bursts(writer).enumerate());
        while let Some((sequence, marks)) = bursts.next().await {
            let producer = Some(v1::Producer {
                id,
                epoch: 0,
                sequence: sequence as u32,
            });
            let request = v1::ProduceRequest {
                producer,
                ..self.request(&marks)
            };
            let attempt = async || {
                timeout(ATTEMPT_TIME, any_node().produce(request.clone()))
                    .await
                    .ok()?
                    .ok()
            };
            let is_stored = |it: &v1::ProduceResult| {
                matches!(it.result, Some(produce_result::Result::BaseOffset(_)))
            };
            let insisting = async {
                while !attempt()
                    .await
                    .is_some_and(|it| it.get_ref().results.iter().all(is_stored))
                {
                    sleep(self.pause).await;
                }
            };
            if timeout(patience, insisting).await.is_err() {
                self.notes.lock().failures += marks.len();
                continue;
            }
            self.notes.lock().acknowledged.extend(marks);
            attempt().await;
        }
    }

    /// Plain records on a stream, with no number and no waiting for answers. Any failure fails the test.
    pub async fn write_by_stream(self, api: Api, writer: &'static str) {
        let (sent, unanswered) = std::sync::mpsc::channel();
        let shared = self.clone();
        let requests = self.bursts(writer).map(move |marks| {
            let request = Some(shared.request(&marks));
            sent.send(marks).unwrap();
            v1::ProduceStreamRequest { request }
        });
        let mut responses = answer(api.records().produce_stream(requests).await).unwrap();
        while let Some(message) = responses.message().await.unwrap() {
            let Some(produce_stream_response::Result::Response(response)) = message.result else {
                panic!("refused: {message:?}")
            };
            response.results.iter().for_each(|it| _ = base_offset(it));
            self.notes
                .lock()
                .acknowledged
                .extend(unanswered.recv().unwrap());
        }
    }

    /// A member of a group, until it is dropped. It works and rests by turns, each for up to `nap`, until the finish.
    pub fn process(
        &self,
        client: Client,
        group: &'static str,
        options: ConsumerOptions,
        nap: Duration,
    ) -> impl Future<Output = ()> + use<> {
        self.notes.lock().groups.entry(group).or_default();
        let Self {
            topic,
            pause,
            notes,
            finish,
        } = self.clone();
        async move {
            let mut consumer = loop {
                match client.consumer(group, [topic], options.clone()).await {
                    Ok(consumer) => break consumer,
                    Err(_) => sleep(pause).await,
                }
            };
            let text =
                |bytes: Option<bytes::Bytes>| String::from_utf8(bytes.unwrap().into()).unwrap();
            let (spell, mut tired) = (|| nap.mul_f32(fastrand::f32()), Instant::now());
            loop {
                if !nap.is_zero() && Instant::now() > tired {
                    finish.run_until_cancelled(sleep(spell())).await;
                    tired = Instant::now() + spell();
                }
                match consumer.next().await {
                    Ok(it) => notes.lock().process(
                        group,
                        (text(it.key), text(it.value).parse().unwrap()),
                        (it.partition, it.offset),
                    ),
                    Err(error) => assert!(error.is_retriable(), "{error}"),
                }
                tokio::task::consume_budget().await;
            }
        }
    }
}

#[test]
fn each_flaw_of_a_sequence_is_found_and_a_record_that_comes_again_is_none() {
    let flaws = |processed: &[(u32, u64)]| {
        let mut notes = Notes::default();
        notes
            .acknowledged
            .extend([0, 1].map(|number| ("k".into(), number)));
        notes.refused.insert(("k".into(), 2));
        processed
            .iter()
            .for_each(|&(number, offset)| notes.process("g", ("k".into(), number), (0, offset)));
        Vec::from_iter(notes.flaws().into_keys())
    };
    assert_eq!(flaws(&[(0, 0), (1, 1), (0, 0), (1, 1)]), []);
    assert_eq!(flaws(&[(1, 1), (0, 0)]), [Flaw::OutOfOrder]);
    assert_eq!(flaws(&[(0, 0), (1, 1), (1, 2)]), [Flaw::StoredTwice]);
    assert_eq!(flaws(&[(0, 0), (1, 1), (2, 2)]), [Flaw::RefusedButStored]);
    assert_eq!(flaws(&[(1, 1)]), [Flaw::Unprocessed]);
}
