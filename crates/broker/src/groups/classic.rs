//! The members of classic groups, whose calls wait for one another.

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_coordinator::wire::{
    self, Claim, ClassicMember, Refusal, Round, Stage, Until, command,
};

use super::polled::{check_claim, new_stream};
use super::{Failure, MAX_MEMBERS, check_label};
use crate::{Broker, Error, ErrorKind};

const MAX_PROTOCOLS: usize = 32;
/// For all members' metadata, and again for all their assignments.
const MAX_GROUP_BYTES: usize = 32 << 20;

/// The generation that a member has entered.
#[derive(Debug)]
pub struct Entered {
    /// Its number, protocol and leader.
    pub round: Round,
    /// Every member, if this one leads.
    pub members: BTreeMap<String, ClassicMember>,
    /// This one leads in place of that one, whose assignments stand.
    pub replaced_leader: Option<String>,
}

impl Broker {
    /// Enters a round, and waits until all members have. `is_new` says that the id has just been made up.
    pub(crate) async fn enter(
        &self,
        group: &str,
        (member, is_new): (String, bool),
        family: String,
        entrant: ClassicMember,
    ) -> Result<Entered, Failure> {
        let route = self.route(group).await?;
        let mut claim = Claim {
            member: member.clone(),
            instance: entrant.instance.clone(),
            epoch: 0,
        };
        check_claim(&claim)?;
        if entrant.protocols.len() > MAX_PROTOCOLS || check_label("protocol type", &family).is_err()
        {
            return Err(Failure::Refused(Refusal::OtherProtocol));
        }
        check_size(
            entrant
                .protocols
                .iter()
                .map(|it| it.name.len() + it.metadata.len()),
        )?;
        let enter = wire::Enter {
            member,
            is_new,
            family,
            entrant: Some(ClassicMember {
                stream: new_stream(),
                ..entrant
            }),
            max_members: MAX_MEMBERS,
            max_bytes: MAX_GROUP_BYTES as u64,
        };
        let outcome = route.submit(command::Kind::Enter(enter)).await?;
        claim.epoch = outcome.generation;
        let answer = route.call(&claim, Until::Gathered).await?;
        Ok(Entered {
            round: answer.round.ok_or(Failure::Refused(Refusal::NoMember))?,
            members: answer.classic_members,
            replaced_leader: outcome.replaced_leader,
        })
    }

    /// Hands in the assignments if the member leads, and waits for its own.
    pub(crate) async fn deal(
        &self,
        group: &str,
        claim: Claim,
        assignments: BTreeMap<String, Bytes>,
    ) -> Result<(Round, Bytes), Failure> {
        let (route, round) = (self.route(group).await?, self.round(group, &claim).await?);
        if round.stage() == Stage::Dealing && round.leader == claim.member {
            check_size(
                assignments
                    .iter()
                    .map(|(id, assignment)| id.len() + assignment.len()),
            )?;
            let claim = Some(claim.clone());
            route
                .submit(command::Kind::Deal(wire::Deal { claim, assignments }))
                .await?;
        }
        let mut answer = route.call(&claim, Until::Dealt).await?;
        let dealt = answer
            .round
            .filter(|round| round.dealt)
            .zip(answer.classic_members.remove(&claim.member));
        let (round, member) = dealt.ok_or(Failure::Refused(Refusal::Rebalancing))?;
        Ok((round, member.assignment))
    }

    /// Notes that a member is alive, and returns how its generation stands.
    pub(crate) async fn round(&self, group: &str, claim: &Claim) -> Result<Round, Failure> {
        let answer = self.route(group).await?.call(claim, Until::Now).await?;
        answer.round.ok_or(Failure::Refused(Refusal::NoMember))
    }
}

fn check_size(sizes: impl Iterator<Item = usize>) -> Result<(), Error> {
    if sizes.sum::<usize>() <= MAX_GROUP_BYTES {
        return Ok(());
    }
    let message =
        format!("a group's metadata and assignments may each have {MAX_GROUP_BYTES} bytes");
    Err(Error::new(ErrorKind::TooLarge, message))
}
