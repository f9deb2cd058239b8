//! When a stream to a follower asks openraft for its next append, and which replies openraft is shown.
//!
//! Whenever openraft is asked, it follows a commit with an empty append, which costs about as much as a full append.
//! If openraft is not asked, the next entries carry the commit instead.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// How long a commit waits for entries to travel with, if nobody reads from the follower.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Pacing {
    /// The index after the last that was sent, and when that was.
    sent: Option<(u64, Instant)>,
    /// Whether each append that awaits its reply is empty, oldest first.
    unanswered: VecDeque<bool>,
    is_unread: bool,
}

/// When to ask for an append, unless the log grows first.
#[derive(Debug, PartialEq, Eq)]
pub enum NextAppend {
    Now,
    At(Instant),
    AfterReplies,
}

impl Pacing {
    pub fn turn(&self, log_end: u64, now: Instant) -> NextAppend {
        match self.sent {
            Some((end, _)) if end < log_end => NextAppend::Now,
            _ if !self.unanswered.is_empty() => NextAppend::AfterReplies,
            Some((_, at)) if self.is_unread && now < at + PATIENCE => NextAppend::At(at + PATIENCE),
            _ => NextAppend::Now,
        }
    }

    pub fn send(&mut self, end: u64, is_empty: bool, now: Instant) {
        self.sent = Some((end, now));
        self.unanswered.push_back(is_empty);
    }

    /// Notes that the oldest append has matched, and returns whether openraft may be told.
    ///
    /// The reply is held back if an empty append is next, because openraft matches replies to appends by their last
    /// entry, which the two appends share. Otherwise reads would not be linearizable:
    ///
    /// 1. Leader A sends entry 10 to B, which accepts it. B's reply is delayed.
    /// 2. B and C elect C, which commits and acknowledges a new write.
    /// 3. A client starts a read at A, and A sends B an empty append after entry 10.
    /// 4. The delayed reply arrives. openraft counts it as an answer to the empty append too.
    /// 5. A counts a majority for its ReadIndex, and serves a read that lacks the new write.
    ///
    /// Nothing is lost by holding the reply back: the reply to the empty append reports the same match index.
    pub fn matched(&mut self, is_unread: bool) -> bool {
        self.is_unread = is_unread;
        self.unanswered.pop_front();
        self.unanswered.front() != Some(&true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_go_at_once_and_a_commit_waits_only_if_nobody_reads() {
        let (mut pacing, now) = (Pacing::default(), Instant::now());
        assert_eq!(pacing.turn(5, now), NextAppend::Now);
        pacing.send(5, false, now);
        assert_eq!(pacing.turn(5, now), NextAppend::AfterReplies);
        assert_eq!(pacing.turn(6, now), NextAppend::Now);
        assert!(pacing.matched(false));
        assert_eq!(pacing.turn(5, now), NextAppend::Now);

        pacing.send(6, false, now);
        assert!(pacing.matched(true));
        assert_eq!(pacing.turn(6, now), NextAppend::At(now + PATIENCE));
        assert_eq!(pacing.turn(7, now), NextAppend::Now);
        assert_eq!(pacing.turn(6, now + PATIENCE), NextAppend::Now);
    }

    #[test]
    fn a_reply_never_stands_in_for_that_to_a_later_empty_append() {
        let (mut pacing, now) = (Pacing::default(), Instant::now());
        for (end, is_empty) in [(1, false), (2, false), (2, true), (2, true), (3, false)] {
            pacing.send(end, is_empty, now);
        }
        let shown = [(); 5].map(|()| pacing.matched(false));
        assert_eq!(shown, [true, false, false, true, true]);
    }
}
