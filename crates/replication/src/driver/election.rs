//! Campaigns while no live node claims the Raft group. Replicas take turns in their order of preference.

use std::time::{Duration, Instant};

use millrace_pacing::Backoff;
use millrace_store::ReplicaId;
use openraft::ServerState;
use openraft::raft::TransferLeaderRequest;

use super::look::Look;
use crate::raft::Vote;
use crate::replica::{Errand, Sent};

/// How long each replica waits for the one ranked before it, after a leader is lost.
const TURN: Duration = Duration::from_millis(150);
/// The turn while nodes are starting, so that the first nodes up do not take every group.
const TURN_AT_START: Duration = Duration::from_secs(1);
const STARTING: Duration = Duration::from_secs(2);
/// The turn in a new group, whose replicas may be among thousands that are being opened.
const TURN_IN_NEW_GROUP: Duration = Duration::from_secs(5);
/// A further turn after waking. It is short, because other replicas wait to wake meanwhile.
const TURN_ON_WAKING: Duration = Duration::from_millis(40);
/// The pauses after refused pre-votes, and the times left to an election under way.
const RETRY: Backoff = Backoff::millis(20, 3000);
const ELECTION: Backoff = Backoff::millis(400, 3000);

#[derive(Default)]
pub struct Election {
    has_been_led: bool,
    /// The term and vote at the last look.
    seen: Option<(u64, Vote)>,
    campaign_at: Option<Instant>,
    /// The campaign fell due while the replica hibernated.
    has_queued: bool,
    pre_votes: Option<Backoff>,
    terms: Option<Backoff>,
}

impl Election {
    /// Returns when to look again.
    pub async fn look(&mut self, look: &Look<'_>) -> Option<Instant> {
        let replica = look.replica;
        let metrics = &look.metrics;
        let now = look.now;
        let before = self.seen.replace((metrics.current_term, metrics.vote));
        let claim = replica.peers.leaders.claim(replica.group);
        let led = metrics.state == ServerState::Leader
            || claim.is_some_and(|claim| claim.term >= metrics.current_term);
        self.has_been_led |= led;
        // A replica that is being removed may be alone in having the entry that says so, and then no other can win.
        let committed = &metrics.committed_membership_config;
        let votes = look.is_voter(replica.id) || committed.voter_ids().any(|it| it == replica.id);
        let votes = votes && !replica.has_regressed();
        if led || !votes || replica.peers.retiring.is_cancelled() || !look.has_live_majority() {
            (self.campaign_at, self.pre_votes, self.terms) = (None, None, None);
            self.has_queued = false;
            return look.while_stuck();
        }

        // The first look comes before openraft has reported anything.
        let has_voted = |vote: Vote| vote.leader_id.term > look.plan.base_term;
        if before.is_some_and(|before| has_voted(before.1) || self.campaign_at.is_some())
            && before != self.seen
        {
            let mut backoff = self.terms.unwrap_or(ELECTION);
            self.campaign_at = Some(now + backoff.pause() + TURN * rank(look, false));
            if before.is_some_and(|(term, _)| term != metrics.current_term) {
                self.terms = Some(backoff);
            }
            self.pre_votes = None;
        }
        let first_turn = self.first_turn(look);
        let campaign_at = *self.campaign_at.get_or_insert(now + first_turn);
        // The preferred replica's campaign may be waiting behind those of its node's other idle replicas.
        let deference = replica.peers.idle_patience() * rank(look, false) * look.is_idle().into();
        if campaign_at + deference > now {
            return Some(campaign_at + deference);
        }
        match replica.engine.send_on(Errand::Campaign) {
            Some(Sent::Now) => {
                self.campaign_at = Some(now + self.pre_votes.get_or_insert(RETRY).pause());
                return None;
            }
            Some(Sent::Earlier) => return None,
            None => {}
        }
        let raft = look.need_raft();
        if std::mem::replace(&mut self.has_queued, raft.is_none()) && raft.is_some() {
            // Two replicas may get their turns together. A replica that wakes without a turn is most likely being
            // asked for its vote.
            let called = TURN * u32::from(!look.has_turn);
            self.campaign_at = Some(now + called + TURN_ON_WAKING * rank(look, false));
            return self.campaign_at;
        }
        let raft = raft?;
        // Naming no successor, this only ends openraft's lease on the lost leader.
        let end_lease = TransferLeaderRequest::new(metrics.vote, ReplicaId::NODE, None);
        drop(raft.handle_transfer_leader(end_lease).await);
        drop(raft.trigger().elect(true).await);
        self.campaign_at = Some(now + self.pre_votes.get_or_insert(RETRY).pause());
        self.campaign_at
    }

    fn first_turn(&self, look: &Look<'_>) -> Duration {
        let joined = look.replica.peers.joined.get();
        let starting = joined.is_some_and(|joined| look.now < joined.since + STARTING);
        if self.has_been_led {
            TURN * rank(look, false)
        } else if starting || look.metrics.current_term > look.plan.base_term {
            TURN_AT_START * rank(look, starting)
        } else {
            TURN_IN_NEW_GROUP * rank(look, false)
        }
    }
}

/// How many replicas are preferred to this one.
fn rank(look: &Look<'_>, counting_down_nodes: bool) -> u32 {
    let members = look.plan.members.iter();
    let before = members.take_while(|member| member.replica != look.replica.id);
    before
        .filter(|member| look.is_voter(member.replica))
        .filter(|member| counting_down_nodes || look.replica.peers.is_up(member.node))
        .count() as u32
}
