//! What every client was told.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The topic that keeps everything for the default seven days, and the one whose retention is always at work.
pub const KEPT: &str = "kept";
pub const BRIEF: &str = "brief";
pub const PARTITIONS: [Partition; 5] = [(KEPT, 0), (KEPT, 1), (KEPT, 2), QUIET, (BRIEF, 0)];
/// Its clients pause together again and again, so that faults also find its replicas idle.
pub const QUIET: Partition = (KEPT, 3);

pub type Partition = (&'static str, u32);

/// Names a record: its writer, and how many that had sent to the partition before it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u32, pub u32);

impl Id {
    /// A value that no writer would make.
    pub const GARBLED: Self = Self(u32::MAX, 0);

    pub fn value(self, (topic, partition): Partition) -> Vec<u8> {
        let copies = 1 + self.1 as usize % 7 * if topic == BRIEF { 60 } else { 4 };
        format!("{} {} {topic}-{partition} ", self.0, self.1)
            .repeat(copies)
            .into()
    }

    pub fn of(value: &[u8], partition: Partition) -> Self {
        let mut numbers = value
            .split(|&byte| byte == b' ')
            .map(|it| str::from_utf8(it).ok()?.parse().ok());
        let id = numbers
            .next()
            .flatten()
            .zip(numbers.next().flatten())
            .map(|(writer, number)| Self(writer, number));
        id.filter(|id| id.value(partition) == value)
            .unwrap_or(Self::GARBLED)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0, self.1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Told {
    Stored(Id, u64),
    Refused(Id),
    Unknown(Id),
    /// The record at an offset.
    Read(u64, Id),
    /// Its place is out of range, and the partition starts here.
    Removed(u64),
    /// It owns the partition from now on, and reads from here.
    Assigned(u64),
    /// Its commit was accepted.
    Committed(u64),
    /// Its group's offset.
    Offset(u64),
    /// The partition's end.
    End(u64),
    /// A replica's offsets, and every record in them.
    Holds(Range<u64>, Vec<(u64, Id)>),
}

/// The name of an enum's variant.
pub fn variant(value: &impl fmt::Debug) -> String {
    let text = format!("{value:?}");
    text.chars().take_while(char::is_ascii_alphabetic).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Client {
    pub kind: &'static str,
    /// Differs between clients of one kind.
    pub number: u32,
    pub group: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    pub client: Client,
    pub partition: Partition,
    /// From before it was asked until after it was answered.
    pub time: Range<Duration>,
    pub told: Told,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Client { kind, number, .. }, (topic, partition)) = (self.client, self.partition);
        let [began, ended] = [self.time.start, self.time.end].map(|it| it.as_secs_f64());
        write!(
            f,
            "{began:8.3} to {ended:8.3}: {kind} {number} in {topic}-{partition}: "
        )?;
        match &self.told {
            Told::Holds(offsets, records) => {
                write!(f, "Holds({offsets:?}, {} records)", records.len())
            }
            told => write!(f, "{told:?}"),
        }
    }
}

/// The operations, in the order in which they ended.
#[derive(Clone)]
pub struct History {
    pub start: Instant,
    pub operations: Arc<Mutex<Vec<Operation>>>,
}

impl History {
    pub fn begin() -> Self {
        Self {
            start: Instant::now(),
            operations: Arc::default(),
        }
    }

    pub fn note(&self, client: Client, partition: Partition, began: Instant, told: Told) {
        let mut operations = self.operations.lock();
        let time = began - self.start..self.start.elapsed();
        operations.push(Operation {
            client,
            partition,
            time,
            told,
        });
    }
}
