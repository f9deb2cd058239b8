//! When a leader hands over, and to whom.

use std::time::Instant;

use millrace_record::NodeId;
use millrace_store::ReplicaId;

use super::look::Look;

pub enum Verdict {
    /// Keep leading, and look again at this time, if there is one.
    Stay(Option<Instant>),
    HandOver(ReplicaId),
}

#[derive(Default)]
pub struct Succession {
    /// The replica that should lead, and when it will have been fit for long enough.
    heir: Option<(ReplicaId, Instant)>,
}

impl Succession {
    pub fn look(&mut self, look: &Look<'_>, in_sync: &[NodeId]) -> Verdict {
        let own = look.replica.id;
        let peers = &look.replica.peers;
        // Those that are leaving come last, and a full disk is better than a node that is about to stop.
        let fit = look.plan.holders().filter(|member| {
            look.is_voter(member.replica)
                && in_sync.contains(&member.node)
                && !peers.is_retiring(member.node)
        });
        let best = fit.min_by_key(|member| {
            let is_leaving = !look.plan.members.contains(member);
            let is_full = peers.is_full(member.node);
            // Between full nodes there is nothing to gain.
            (is_leaving, is_full, is_full && member.replica != own)
        });
        let Some(best) = best.filter(|best| best.replica != own) else {
            self.heir = None;
            return Verdict::Stay(None);
        };
        // The spread keeps a returning node from being handed all its Raft groups at one moment.
        let return_after = peers.settings.return_after;
        let wait = || return_after.mul_f32(1.0 + fastrand::f32() / 2.0);
        let waiting = self.heir.filter(|(heir, _)| *heir == best.replica);
        let due = waiting.map_or_else(|| look.now + wait(), |(_, due)| due);
        self.heir = Some((best.replica, due));
        let is_urgent = peers.is_retiring(peers.node)
            || peers.is_full(peers.node)
            || look.plan.moving.is_some();
        if is_urgent || due <= look.now {
            Verdict::HandOver(best.replica)
        } else {
            Verdict::Stay(Some(due))
        }
    }
}
