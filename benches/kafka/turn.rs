//! One system's turn: how each work is measured on its cluster.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytesize::{GIB, MIB};
use millrace_testkit::Child;

use crate::brokers::{Brokers, System};
use crate::java::{Answer, Client};
use crate::results::{Figures, GRPC, Results, SYNCING};
use crate::support::{MILLRACE, NODES};
use crate::works::Work;

/// The records a second of a producer that is there to be disturbed.
const LIGHT_RATE: u64 = 2000;

/// Each partition keeps 64 MiB.
const RETENTION: &str = "topic.retention.bytes=67108864 topic.segment.bytes=33554432";

/// What a producer sends.
#[derive(Clone, Copy)]
struct Shape {
    partitions: u32,
    size: u64,
    producers: u32,
    rate: Option<u64>,
    /// More words for the Java client.
    words: &'static str,
}

const PLAIN: Shape = Shape {
    partitions: 16,
    size: 1024,
    producers: 1,
    rate: None,
    words: "",
};
const LIGHT: Shape = Shape {
    rate: Some(LIGHT_RATE),
    ..PLAIN
};
const LARGE: Shape = Shape {
    words: "producer.batch.size=262144 producer.linger.ms=10",
    ..PLAIN
};

/// Small keyed records, with time enough to create thousands of partitions. The producer takes 16 KiB for each batch
/// however small, so its default buffer would hold every system to 2,048 batches under way.
const SPREAD: Shape = Shape {
    size: 200,
    words: "keyed=yes producer.buffer.memory=268435456 admin.default.api.timeout.ms=300000 admin.request.timeout.ms=300000",
    ..PLAIN
};

/// One system's turn.
pub struct Turn<'a> {
    pub system: &'static str,
    pub brokers: Brokers,
    pub client: &'a mut Client,
    pub results: &'a mut Results,
    pub duration: Duration,
    pub half_rate: Option<u64>,
    pub idle_partitions: u32,
}

impl Turn<'_> {
    pub fn run(&mut self, work: Work) -> Result<()> {
        let figures = match work {
            Work::Start => self.first_write()?,
            Work::Default => return self.both_clients(work, PLAIN),
            Work::Large => return self.both_clients(work, LARGE),
            Work::Small => return self.both_clients(work, Shape { size: 100, ..PLAIN }),
            Work::Keyed => {
                let shape = Shape {
                    partitions: 256,
                    producers: 20,
                    words: "keyed=yes",
                    ..PLAIN
                };
                return self.both_clients(work, shape);
            }
            Work::Half => {
                let rate = self
                    .half_rate
                    .context("`half` needs --half-rate, or Kafka to run `default` too")?;
                return self.both_clients(
                    work,
                    Shape {
                        rate: Some(rate),
                        ..PLAIN
                    },
                );
            }
            Work::Serial => {
                let shape = Shape {
                    partitions: 1,
                    words: "serial=yes producer.linger.ms=0",
                    ..PLAIN
                };
                self.on_new_topic(shape, "", |turn| turn.write(shape, turn.duration, ""))?
            }
            Work::Transaction => self.transact(1)?,
            Work::Transactions => self.transact(16)?,
            Work::Groups => self.write_steadily(PLAIN, self.duration, "consume=5")?,
            Work::Trickle => {
                let shape = Shape {
                    partitions: 1000,
                    rate: Some(2000),
                    ..SPREAD
                };
                self.write_steadily(shape, self.duration, "consume=1")?
            }
            Work::Dealt => self.deal()?,
            Work::Wide => {
                let shape = Shape {
                    partitions: 3000,
                    ..SPREAD
                };
                self.write_steadily(shape, self.duration, "")?
            }
            Work::Backlog | Work::Cold => {
                self.on_new_topic(LIGHT, "", |turn| turn.read_backlog(work == Work::Cold))?
            }
            Work::Sustained => self.sustain()?,
            Work::Failover => self.fail_over()?,
            Work::Idle => self.idle()?,
        };
        self.results.add(work, self.system, figures);
        Ok(())
    }

    /// Has Kafka sync each write.
    pub fn run_syncing(&mut self, work: Work) -> Result<()> {
        let system = std::mem::replace(&mut self.system, SYNCING);
        self.run(work)?;
        self.system = system;
        Ok(())
    }

    /// Runs the common paths until a JVM has compiled them.
    pub fn warm_up(&mut self, time: Duration) -> Result<()> {
        let shape = Shape {
            rate: Some(20_000),
            ..PLAIN
        };
        // Twice, because a JVM throws code away when it first sees a topic deleted.
        let mut half = || {
            self.on_new_topic(shape, RETENTION, |turn| {
                turn.write(shape, time / 2, "consume=1")
            })
        };
        half().and_then(|_| half()).map(drop)
    }

    fn order(&mut self, verb: &str, shape: Shape, time: Duration, more: &str) -> Result<()> {
        let Shape {
            partitions,
            size,
            producers,
            rate,
            words,
        } = shape;
        let (servers, milliseconds) = (&self.brokers.servers, time.as_millis());
        let rate = rate.map_or(String::new(), |rate| format!("rate={rate}"));
        self.client.order(&format!(
            "do={verb} servers={servers} topic=load partitions={partitions} size={size} producers={producers} milliseconds={milliseconds} {rate} {words} {more}"
        ))
    }

    fn ask(&mut self, verb: &str, shape: Shape, more: &str) -> Result<Answer> {
        self.order(verb, shape, self.duration, more)?;
        self.client.answer()
    }

    fn on_new_topic(
        &mut self,
        shape: Shape,
        settings: &str,
        work: impl FnOnce(&mut Self) -> Result<Figures>,
    ) -> Result<Figures> {
        let flush = match self.system {
            SYNCING => "topic.flush.messages=1",
            _ => "",
        };
        self.ask("create", shape, &format!("{settings} {flush}"))?;
        let figures = work(self)?;
        self.ask("delete", shape, "")?;
        self.settle().and(Ok(figures))
    }

    /// Waits for the brokers to finish deleting, or for twenty seconds. Freeing space keeps the disk busy, and not them.
    fn settle(&self) -> Result<()> {
        for _ in 0..20 {
            let (seconds, free) = (self.broker_seconds()?, self.brokers.free_bytes()?);
            sleep(Duration::from_secs(1));
            if self.broker_seconds()? - seconds < 0.2
                && self.brokers.free_bytes()? < free + 16 * MIB
            {
                break;
            }
        }
        self.brokers.cool()
    }

    fn broker_seconds(&self) -> Result<f64> {
        Ok(self
            .processor_times()?
            .iter()
            .sum::<Duration>()
            .as_secs_f64())
    }

    fn processor_times(&self) -> Result<Vec<Duration>> {
        self.brokers
            .processes()
            .map(Child::processor_time)
            .collect()
    }

    /// The most that any broker has had resident since its peak was reset, in MiB.
    fn memory(&self) -> Result<f64> {
        let sizes = self
            .brokers
            .processes()
            .map(Child::peak_memory)
            .collect::<Result<Vec<_>>>()?;
        Ok(sizes.into_iter().max().unwrap_or_default().as_u64() as f64 / MIB as f64)
    }

    fn measure(
        &mut self,
        size: u64,
        load: impl FnOnce(&mut Self) -> Result<Answer>,
    ) -> Result<Figures> {
        let before = (
            self.broker_seconds()?,
            self.client.process.processor_time()?,
        );
        self.brokers.processes().try_for_each(Child::reset_peak)?;
        let answer = load(self)?;
        let (bytes, client) = (
            (answer.records * size) as f64,
            self.client.process.processor_time()? - before.1,
        );
        let mut figures = Figures::from([
            ("records_per_second", answer.records as f64 / answer.seconds),
            ("megabytes_per_second", bytes / 1e6 / answer.seconds),
            (
                "broker_cpu_seconds_per_gib",
                (self.broker_seconds()? - before.0) / bytes * GIB as f64,
            ),
            ("java_client_cores", client.as_secs_f64() / answer.seconds),
            ("broker_memory_mib", self.memory()?),
        ]);
        if let Some(it) = answer.ack_latency_ms {
            figures.extend([
                ("ack_p50_ms", it.p50),
                ("ack_p99_ms", it.p99),
                ("ack_p999_ms", it.p999),
            ]);
        }
        if let Some(it) = answer.end_to_end_latency_ms {
            figures.extend([
                ("end_to_end_p50_ms", it.p50),
                ("end_to_end_p99_ms", it.p99),
                ("end_to_end_p999_ms", it.p999),
            ]);
        }
        if let [first @ (1..), .., last] = answer.tenths {
            figures.insert("last_tenth_to_first", last as f64 / first as f64);
        }
        Ok(figures)
    }

    fn write(&mut self, shape: Shape, time: Duration, more: &str) -> Result<Figures> {
        self.measure(shape.size, |turn| {
            turn.order("write", shape, time, more)?;
            turn.client.answer()
        })
    }

    /// Writes to a new topic. The figures leave out connecting and each partition's first record.
    fn write_steadily(&mut self, shape: Shape, time: Duration, more: &str) -> Result<Figures> {
        self.on_new_topic(shape, "", |turn| {
            turn.order("write", shape, time, &format!("announce=yes {more}"))?;
            turn.client.answer()?;
            turn.measure(shape.size, |turn| turn.client.answer())
        })
    }

    fn deal(&mut self) -> Result<Figures> {
        const CPU: &str = "broker_cpu_seconds_per_gib";
        let few = Shape {
            rate: Some(500),
            ..SPREAD
        };
        let many = Shape {
            partitions: 5000,
            ..few
        };
        let on_few = self.write_steadily(few, self.duration, "dealt=yes")?;
        let mut figures = self.write_steadily(many, 2 * self.duration, "dealt=yes")?;
        figures.insert("times_the_cpu_on_16_partitions", figures[CPU] / on_few[CPU]);
        Ok(figures)
    }

    /// Produces and consumes at once with the Java client, and on Millrace with the Rust client too.
    fn both_clients(&mut self, work: Work, shape: Shape) -> Result<()> {
        let figures = self.on_new_topic(shape, "", |turn| {
            turn.write(shape, turn.duration, "consume=1")
        })?;
        self.results.add(work, self.system, figures);
        // The Rust client fills a large batch for one partition after another, which is neither of these works.
        let is_comparable = !matches!(work, Work::Default | Work::Keyed);
        if let Some(servers) = self.brokers.grpc_servers().filter(|_| is_comparable) {
            let mut bench = Command::new(MILLRACE);
            bench
                .args(["bench", "--json", "--servers", &servers])
                .stderr(Stdio::inherit());
            bench.arg(format!("--duration={}ms", self.duration.as_millis()));
            bench.arg(format!("--partitions={}", shape.partitions));
            bench.arg(format!("--record-size={}", shape.size));
            bench.args(shape.rate.map(|rate| format!("--rate={rate}")));
            let mut figures = self.measure(shape.size, |_| {
                let output = bench.output()?;
                ensure!(
                    output.status.success(),
                    "`millrace bench` ended with {}",
                    output.status
                );
                Ok(serde_json::from_slice(&output.stdout)?)
            })?;
            figures.remove("java_client_cores");
            self.results.add(work, GRPC, figures);
            self.settle()?;
        }
        Ok(())
    }

    /// Its acknowledgements are commits.
    fn transact(&mut self, producers: u32) -> Result<Figures> {
        const RECORDS: f64 = 10.0;
        let (shape, words) = (
            Shape { producers, ..PLAIN },
            format!("records={RECORDS} spread=2"),
        );
        // The warming up had no transactions.
        self.on_new_topic(shape, "", |turn| {
            let time = turn.duration
                * if turn.system == System::Kafka.label() {
                    6
                } else {
                    1
                };
            turn.order(
                "transact",
                Shape {
                    producers: 16,
                    ..shape
                },
                time,
                &words,
            )?;
            turn.client.answer().map(|_| Figures::new())
        })?;
        let mut figures = self.on_new_topic(shape, "", |turn| {
            turn.measure(shape.size, |turn| turn.ask("transact", shape, &words))
        })?;
        figures.insert(
            "transactions_per_second",
            figures["records_per_second"] / RECORDS,
        );
        Ok(figures)
    }

    fn first_write(&mut self) -> Result<Figures> {
        self.on_new_topic(
            Shape {
                partitions: 1,
                ..PLAIN
            },
            "",
            |turn| {
                turn.ask(
                    "touch",
                    Shape {
                        partitions: 1,
                        ..PLAIN
                    },
                    "",
                )?;
                Ok([(
                    "seconds_to_first_write",
                    turn.brokers.started.elapsed().as_secs_f64(),
                )]
                .into())
            },
        )
    }

    fn read_backlog(&mut self, is_cold: bool) -> Result<Figures> {
        let backlog = Shape {
            partitions: 1,
            rate: Some(100_000),
            ..LARGE
        };
        self.ask("create", backlog, "topic=backlog")?;
        self.ask("write", backlog, "topic=backlog")?;
        if is_cold {
            self.settle()?;
        }
        let undisturbed = self.write(LIGHT, self.duration / 2, "")?["ack_p99_ms"];
        let mut figures = self.measure(backlog.size, |turn| {
            turn.ask("backlog", LIGHT, "backlog=backlog")
        })?;
        figures.remove("last_tenth_to_first");
        figures.insert("undisturbed_ack_p99_ms", undisturbed);
        self.ask("delete", backlog, "topic=backlog")
            .and(Ok(figures))
    }

    fn sustain(&mut self) -> Result<Figures> {
        self.on_new_topic(LARGE, RETENTION, |turn| {
            turn.write(LARGE, 60 * turn.duration, "")
        })
    }

    fn fail_over(&mut self) -> Result<Figures> {
        let shape = Shape {
            rate: self.half_rate.or(LIGHT.rate),
            ..PLAIN
        };
        self.ask("create", shape, "")?;
        self.order("write", shape, self.duration, "")?;
        sleep(self.duration / 2);
        self.brokers.kill(NODES[0]);
        Ok([("longest_wait_ms", self.client.answer()?.longest_wait_ms)].into())
    }

    fn idle(&mut self) -> Result<Figures> {
        let shape = Shape {
            partitions: self.idle_partitions,
            ..PLAIN
        };
        let created = self.ask(
            "create",
            shape,
            "admin.default.api.timeout.ms=300000 admin.request.timeout.ms=300000",
        )?;
        self.ask("touch", shape, "")?;
        self.settle()?;
        // Both systems have chores in the minute after a write.
        sleep(7 * self.duration);
        self.brokers.processes().try_for_each(Child::reset_peak)?;
        let (before, started) = (self.processor_times()?, Instant::now());
        sleep(2 * self.duration);
        let used = std::iter::zip(self.processor_times()?, before).map(|(now, then)| now - then);
        let cores = used
            .max()
            .unwrap_or_default()
            .div_duration_f64(started.elapsed());
        let memory = self.memory()?;
        self.brokers.kill(NODES[0]);
        Ok(Figures::from([
            ("seconds_to_create", created.seconds),
            ("idle_percent_of_a_core", 100.0 * cores),
            ("broker_memory_mib", memory),
            (
                "seconds_to_write_after_a_death",
                self.ask("touch", shape, "every=100")?.seconds,
            ),
        ]))
    }
}
