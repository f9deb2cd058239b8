//! The faults, and when a seed has them happen.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::history::variant;
use crate::harness::Rot;

/// The nodes that found the cluster.
pub const FOUNDERS: [u32; 3] = [1, 2, 3];
/// The node that comes and goes.
pub const VISITOR: u32 = 4;

/// Something that happens to some nodes. Most last for a while.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
    /// From every other node, both ways.
    Isolate,
    /// Nothing that it sends arrives.
    Mute,
    /// Nothing that is sent to it arrives.
    Deafen,
    /// From this node alone.
    CutLink(u32),
    SlowLinks(Duration),
    /// A bit changes in one of so many reads from its links, both ways.
    FlippedBits(u32),
    /// By this many seconds.
    ClockJump(i64),
    /// By this many seconds, which is more than any topic's retention.
    ClockLeap(i64),
    SlowDisk(Duration),
    FailedWrite,
    FailedSync,
    /// With this many bytes free.
    FullDisk(u64),
    PowerCut,
    /// Of one file, while the node runs or while it is down.
    Rot {
        how: Rot,
        while_down: bool,
    },
    /// The disk is replaced with an empty one.
    Wipe,
    /// The visitor joins and gets its share, or is decommissioned.
    Membership,
    /// The node has run the last release until now. It is stopped cleanly, and started as this build.
    Upgrade,
}

impl Fault {
    pub fn keeps_down(self) -> bool {
        matches!(
            self,
            Self::Kill
                | Self::PowerCut
                | Self::Wipe
                | Self::Rot {
                    while_down: true,
                    ..
                }
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blow {
    pub at: Duration,
    pub lasts: Duration,
    pub fault: Fault,
    pub nodes: Vec<u32>,
}

impl fmt::Display for Blow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            at,
            lasts,
            fault,
            nodes,
        } = self;
        write!(
            f,
            "{:8.3} for {:.3}: {fault:?} on {nodes:?}",
            at.as_secs_f64(),
            lasts.as_secs_f64()
        )
    }
}

/// Faults of every kind, or of those named in `only`, about every two seconds and often overlapping.
pub fn schedule(seed: u64, duration: Duration, only: &[String]) -> Vec<Blow> {
    let mut rng = Rng::with_seed(seed);
    // Data is promised to survive its loss on a minority, so one node suffers all of that.
    let (unlucky, mut at, mut blows) = (rng.u32(1..=3), Duration::ZERO, Vec::new());
    // Likewise, only a minority may have its clock wrong by more than the retention.
    let (drifter, mut deck) = (rng.u32(1..=3), Vec::new());
    loop {
        at += Duration::from_millis(rng.u64(100..3900));
        if at >= duration {
            return blows;
        }
        // Dealt from a deck, so that even a short run has most kinds.
        if deck.is_empty() {
            deck = deal(&mut rng, unlucky, drifter);
            deck.retain(|(fault, _)| only.is_empty() || only.contains(&variant(fault)));
        }
        let (fault, nodes) = deck.pop().expect("a kind of fault has been named");
        let lasts = match fault {
            // Longer than a node waits for its disk.
            Fault::SlowDisk(time) if time.as_secs() > 0 => time,
            Fault::ClockJump(_) | Fault::ClockLeap(_) => {
                Duration::from_millis(rng.u64(1000..20_000))
            }
            _ => Duration::from_millis(rng.u64(200..4000)),
        };
        blows.push(Blow {
            at,
            lasts,
            fault,
            nodes,
        });
    }
}

fn deal(rng: &mut Rng, unlucky: u32, drifter: u32) -> Vec<(Fault, Vec<u32>)> {
    const DAY: i64 = 24 * 3600;
    let milliseconds = Duration::from_millis;
    let on_any = [
        Fault::Kill,
        Fault::Kill,
        Fault::Freeze,
        Fault::Freeze,
        Fault::Isolate,
        Fault::Mute,
        Fault::Deafen,
        Fault::SlowLinks(milliseconds(rng.u64(10..700))),
        Fault::FlippedBits(rng.u32(2..200)),
        Fault::ClockJump(rng.i64(-3 * DAY..3 * DAY)),
        Fault::SlowDisk(milliseconds(if rng.u8(..4) == 0 {
            6500
        } else {
            rng.u64(20..500)
        })),
        Fault::FailedWrite,
        Fault::FailedSync,
        Fault::FullDisk([0, 1 << 20, 8 << 20][rng.usize(..3)]),
        Fault::PowerCut,
    ];
    let mut deck = Vec::from_iter(on_any.map(|fault| {
        let mut nodes = vec![rng.u32(1..=3)];
        // Now and then a second as well, which may make a majority.
        nodes.extend(Some(rng.u32(1..=12)).filter(|it| *it <= VISITOR && !nodes.contains(it)));
        (fault, nodes)
    }));
    let (end, every_node) = (rng.u32(1..=3), Vec::from_iter(1..=VISITOR));
    deck.extend([
        (Fault::CutLink(end % 3 + 1), vec![end]),
        (
            Fault::SlowDisk(milliseconds(rng.u64(20..200))),
            every_node.clone(),
        ),
        (Fault::PowerCut, every_node),
        (Fault::ClockLeap(rng.i64(8 * DAY..400 * DAY)), vec![drifter]),
        (
            Fault::ClockLeap(-rng.i64(8 * DAY..400 * DAY)),
            vec![drifter],
        ),
        (Fault::Membership, vec![VISITOR]),
    ]);
    deck.extend(Rot::ALL.map(|how| {
        (
            Fault::Rot {
                how,
                while_down: rng.bool(),
            },
            vec![unlucky],
        )
    }));
    deck.extend((rng.u8(..3) == 0).then(|| (Fault::Wipe, vec![unlucky])));
    rng.shuffle(&mut deck);
    deck
}
