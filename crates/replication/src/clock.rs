//! The time that a majority of the nodes agree on, so that one wrong clock removes nothing early.
//!
//! Each heartbeat carries its sender's wall clock. A clock is kept as its origin: what it showed when this node started,
//! going by the machine's boot clock, which never steps and which counts suspended time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use boot_time::Instant;
use millrace_record::NodeId;
use parking_lot::Mutex;

use crate::GroupError;

/// Clocks that are this close count as equal, and a smaller change of a clock is no step.
const TOLERANCE_MS: u64 = 1000;
/// Reading this node's two clocks may take this long, which is far too little to pass for a step.
const MAX_READING_MS: i64 = 100;
/// How many of a lone node's steps are remembered.
const MAX_STEPS: usize = 64;

/// The cluster's time, in milliseconds since 1970.
pub struct AgreedClock {
    node: NodeId,
    started: Instant,
    clocks: Mutex<Clocks>,
}

/// A jump of a lone node's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Step {
    from_ms: i64,
    to_ms: i64,
}

#[derive(Default)]
struct Clocks {
    /// How many nodes the cluster has. 0 until this node has joined it.
    nodes: usize,
    own: i64,
    /// The peers that are connected.
    peers: BTreeMap<NodeId, i64>,
    /// The connected peers that have yet to be upgraded, and send no clock. Writes do not wait for their clocks.
    clockless: BTreeSet<NodeId>,
    /// The latest origin that a majority of the clocks have reached. Missing while no majority is heard.
    reached: Option<i64>,
    /// The median, as of when a majority was last heard.
    agreed: Option<i64>,
    /// Oldest first.
    steps: VecDeque<Step>,
}

impl AgreedClock {
    pub(crate) fn new(node: NodeId) -> Self {
        let clocks = Clocks {
            own: millrace_record::now_ms(),
            ..Clocks::default()
        };
        Self {
            node,
            started: Instant::now(),
            clocks: clocks.into(),
        }
    }

    /// The best guess at the time, for what no expiry depends on.
    pub fn now_ms(&self) -> i64 {
        self.read(|clocks, uptime_ms| clocks.now_ms(uptime_ms))
    }

    /// The time to store with whatever happens now and expires later. A minority of wrong clocks cannot make it early.
    ///
    /// To tell whether a stored time is old enough to act on, compare it with [`ago`](Self::ago) and not with this.
    pub fn stamp(&self) -> Result<i64, GroupError> {
        let stamp = self.read(|clocks, uptime_ms| clocks.stamp(uptime_ms));
        stamp.ok_or(GroupError::Unavailable)
    }

    /// A stored time that is below this is surely older than `age`. It is `i64::MIN` while no majority is heard.
    pub fn ago(&self, age: Duration) -> i64 {
        self.read(|clocks, uptime_ms| clocks.ago(uptime_ms, age))
    }

    /// Why there is no [`stamp`](Self::stamp), if there is none.
    pub fn why_unstamped(&self) -> Option<String> {
        self.stamp().is_err().then(|| {
            format!(
                "node {} has heard from too few nodes since its start to trust its clock, and takes no writes; start at least half of the nodes",
                self.node
            )
        })
    }

    /// How many milliseconds each connected node's clock is ahead of the agreed time. Empty while no majority is heard.
    pub fn skews(&self) -> BTreeMap<NodeId, i64> {
        self.read(|clocks, _| {
            let Some(agreed) = clocks.reached.and(clocks.agreed) else {
                return BTreeMap::new();
            };
            let origins = clocks.peers.iter().chain([(&self.node, &clocks.own)]);
            origins
                .map(|(&node, origin)| (node, origin.saturating_sub(agreed)))
                .collect()
        })
    }

    /// What this node's clock showed before and after each step that it has made while the node was alone, oldest first.
    pub fn steps(&self) -> Vec<(i64, i64)> {
        self.read(|clocks, _| Vec::from_iter(clocks.steps.iter().map(|it| (it.from_ms, it.to_ms))))
    }

    /// Takes up the [`steps`](Self::steps) from before a restart. Of too many, the latest are kept.
    pub fn recall_steps(&self, steps: impl Iterator<Item = (i64, i64)>) {
        let steps = steps.map(|(from_ms, to_ms)| Step { from_ms, to_ms });
        let mut steps = VecDeque::from_iter(steps);
        steps.drain(..steps.len().saturating_sub(MAX_STEPS));
        self.clocks.lock().steps = steps;
    }

    pub(crate) fn set_nodes(&self, nodes: usize) {
        self.read(|clocks, _| clocks.set_nodes(nodes));
    }

    /// Takes in what a peer's clock shows, if the peer's release sends that.
    pub(crate) fn hear(&self, node: NodeId, clock_ms: Option<i64>) {
        self.read(|clocks, uptime_ms| match clock_ms {
            Some(ms) => {
                clocks.peers.insert(node, ms.saturating_sub(uptime_ms));
                clocks.agree();
            }
            None => _ = clocks.clockless.insert(node),
        });
    }

    pub(crate) fn forget(&self, node: NodeId) {
        self.read(|clocks, _| {
            clocks.peers.remove(&node);
            clocks.clockless.remove(&node);
            clocks.agree();
        });
    }

    fn read<T>(&self, with: impl FnOnce(&mut Clocks, i64) -> T) -> T {
        let mut clocks = self.clocks.lock();
        let uptime_ms = || self.started.elapsed().as_millis() as i64;
        // A pause between the readings of the two clocks would pass for a step.
        let (uptime_ms, wall_ms) = loop {
            let before = uptime_ms();
            let wall_ms = millrace_record::now_ms();
            if uptime_ms() - before <= MAX_READING_MS {
                break (before, wall_ms);
            }
        };
        clocks.set_own(uptime_ms, wall_ms);
        with(&mut clocks, uptime_ms)
    }
}

impl Clocks {
    fn set_own(&mut self, uptime_ms: i64, wall_ms: i64) {
        let step = Step {
            from_ms: self.own + uptime_ms,
            to_ms: wall_ms,
        };
        self.own = wall_ms - uptime_ms;
        if step.from_ms.abs_diff(step.to_ms) <= TOLERANCE_MS {
            return;
        }
        tracing::warn!(
            "this machine's clock has stepped by {:+} s",
            (step.to_ms - step.from_ms) / 1000
        );
        if self.nodes == 1 {
            if self.steps.len() == MAX_STEPS {
                self.steps.pop_front();
            }
            self.steps.push_back(step);
        }
        self.agree();
    }

    /// A starting node first hears of the cluster as it was when the node joined. A majority of that proves nothing.
    fn set_nodes(&mut self, nodes: usize) {
        self.agreed.take_if(|_| nodes > self.nodes);
        self.nodes = nodes;
        self.agree();
    }

    /// The clocks that are heard, earliest first.
    fn origins(&self) -> Vec<i64> {
        let mut origins = Vec::from_iter(self.peers.values().copied().chain([self.own]));
        origins.sort_unstable();
        origins
    }

    fn agree(&mut self) {
        let origins = self.origins();
        let majority = self.nodes / 2 + 1;
        if self.nodes == 0 || origins.len() < majority {
            self.reached = None;
            return;
        }
        // These are the same clock when every node of an odd number is heard. Otherwise the last agreement decides.
        let one = origins[origins.len() - majority];
        let other = origins[majority - 1];
        let early = one.min(other);
        let late = one.max(other);
        self.reached = Some(early);
        self.agreed = Some(self.agreed.unwrap_or(late).clamp(early, late));
    }

    /// There is no stamp until more clocks have been heard than may be wrong. Otherwise:
    ///
    /// 1. Two of five nodes start with clocks that are a month behind, and hear only each other.
    /// 2. Those two are a majority of a partition, so a batch is stored, with a time of a month ago.
    /// 3. The other nodes return. Retention removes the batch, or its producer is forgotten and a repeat is stored twice.
    fn stamp(&self, uptime_ms: i64) -> Option<i64> {
        let minority = self.nodes.checked_sub(1)? / 2;
        let origins = self.origins();
        if self.agreed.is_none() && origins.len() + self.clockless.len() <= minority {
            return None;
        }
        // An earlier agreement is not enough, because a machine that was frozen may not have counted the time.
        let not_early = origins.get(minority).or(origins.last())?;
        let not_early_ms = not_early.saturating_add(uptime_ms);
        let now_ms = self.now_ms(uptime_ms);
        let is_slow = not_early_ms > now_ms.saturating_add_unsigned(TOLERANCE_MS);
        Some(if is_slow { not_early_ms } else { now_ms })
    }

    /// While the clocks disagree, the result errs on the late side.
    fn now_ms(&self, uptime_ms: i64) -> i64 {
        let origin = match self.agreed {
            Some(agreed) if agreed.abs_diff(self.own) <= TOLERANCE_MS => self.own,
            Some(agreed) if self.reached.is_some() => agreed,
            Some(earlier) => earlier.max(self.own),
            None => self.peers.values().copied().fold(self.own, i64::max),
        };
        origin.saturating_add(uptime_ms)
    }

    /// Nobody can tell a lone node whether its clock was right before a step or after it, so the step counts as no time:
    ///
    /// 1. The clock is a week behind, and a batch with a retention of one day is stored at "Monday 10:00".
    /// 2. An hour later the clock is put right. By the new time the batch is a week old.
    /// 3. "A day ago" lies before the step, so it is told by the clock of then, and the batch stays for 23 more hours.
    fn ago(&self, uptime_ms: i64, age: Duration) -> i64 {
        let Some(reached) = self.reached else {
            return i64::MIN;
        };
        let origin = if self.nodes == 1 { self.own } else { reached };
        let age_ms = age.as_millis().try_into().unwrap_or(u64::MAX);
        let now_ms = origin.saturating_add(uptime_ms);
        let mut then = now_ms.saturating_sub_unsigned(age_ms);
        let mut earliest = then;
        for step in self.steps.iter().rev() {
            if then >= step.to_ms {
                break;
            }
            then = then.saturating_sub(step.to_ms.saturating_sub(step.from_ms));
            earliest = earliest.min(then);
        }
        earliest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const WEEK: i64 = 168 * HOUR;
    /// The right time at the node's start.
    const START: i64 = 3000 * WEEK;
    const DAY: Duration = Duration::from_secs(86_400);

    /// A cluster whose clocks are off by these amounts, with this node's first.
    fn heard(nodes: usize, errors: &[i64]) -> Clocks {
        let origins = errors[1..].iter().map(|error| START + error);
        let mut clocks = Clocks {
            nodes,
            own: START + errors[0],
            peers: (2..).map(NodeId).zip(origins).collect(),
            ..Clocks::default()
        };
        clocks.agree();
        clocks
    }

    #[test]
    fn a_minority_of_wrong_clocks_never_makes_anything_look_older_than_it_is() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let nodes = random.usize(1..8);
            let mut errors = vec![0; nodes];
            for error in &mut errors[..(nodes - 1) / 2] {
                *error = random.i64(2..1000) * HOUR * random.i64(-1..=1);
            }
            random.shuffle(&mut errors);
            let all = heard(nodes, &errors);
            assert_eq!(all.now_ms(0), START, "{errors:?}");
            assert_eq!(all.ago(0, DAY), START - 24 * HOUR, "{errors:?}");

            let up = random.usize(nodes / 2 + 1..=nodes);
            let some = heard(nodes, &errors[..up]);
            assert!(some.now_ms(0) >= START, "{up} of {errors:?}");
            assert!(some.ago(0, DAY) <= START - 24 * HOUR, "{up} of {errors:?}");

            let up = random.usize(1..=nodes);
            let stamp = heard(nodes, &errors[..up]).stamp(0);
            assert_eq!(stamp.is_some(), up > (nodes - 1) / 2, "{up} of {nodes}");
            assert!(stamp.is_none_or(|it| it >= START), "{up} of {errors:?}");
        }
    }

    #[test]
    fn nothing_is_old_while_no_majority_is_heard() {
        assert_eq!(heard(3, &[WEEK]).ago(0, DAY), i64::MIN);
        assert_eq!(heard(0, &[0]).ago(0, DAY), i64::MIN);
    }

    #[test]
    fn a_node_that_has_once_heard_a_majority_stamps_by_itself() {
        let mut clocks = heard(3, &[-WEEK, 0, 0]);
        clocks.peers.clear();
        clocks.agree();
        assert_eq!(clocks.stamp(HOUR), Some(START + HOUR));
    }

    #[test]
    fn an_agreement_of_the_cluster_as_it_once_was_gives_no_stamp() {
        let mut clocks = heard(1, &[-WEEK]);
        clocks.set_nodes(3);
        assert_eq!(clocks.stamp(0), None);
    }

    #[test]
    fn a_node_whose_clocks_have_both_stood_still_stamps_by_its_peer() {
        let mut clocks = heard(3, &[0, 0, 0]);
        clocks.peers = [(NodeId(2), START + WEEK)].into();
        clocks.agree();
        assert_eq!(clocks.stamp(0), Some(START + WEEK));
    }

    #[test]
    fn the_last_agreement_decides_between_two_clocks_that_differ() {
        let mut clocks = heard(3, &[WEEK, 0, 0]);
        clocks.peers.pop_last();
        clocks.agree();
        assert_eq!(clocks.now_ms(HOUR), START + HOUR);
    }

    #[test]
    fn a_step_of_a_lone_clock_counts_as_no_time() {
        for (before, after) in [(-WEEK, 0), (0, WEEK)] {
            let mut clocks = heard(1, &[before]);
            let first = clocks.now_ms(0);
            clocks.set_own(HOUR, START + HOUR + after);
            let second = clocks.now_ms(2 * HOUR);
            assert_eq!(second, START + 2 * HOUR + after);
            for (stored, at) in [(first, 0), (second, 2 * HOUR)] {
                assert!(stored >= clocks.ago(at + 24 * HOUR, DAY));
                assert!(stored < clocks.ago(at + 24 * HOUR + 1, DAY));
            }
        }
    }
}
