//! Says in words why the coordinator has refused a command.

use millrace_coordinator::wire::Refusal;
use millrace_error::{Error, ErrorKind};

/// Why a group did not do something, for a front whose protocol tells refusals apart.
#[derive(Debug)]
pub enum Failure {
    /// Nothing was changed.
    Refused(Refusal),
    /// The request was bad, or the coordinator did not answer.
    Failed(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Failure {
    /// The failure in words, which name the group or the transactional id.
    pub fn explain(self, group: &str) -> Error {
        let refusal = match self {
            Self::Refused(refusal) => refusal,
            Self::Failed(error) => return error,
        };
        let error = |noun, kind, cause| Error::new(kind, format!("{noun} {group:?} {cause}"));
        let of_group = |kind, cause| error("group", kind, cause);
        let of_id = |kind, cause| error("transactional id", kind, cause);
        match refusal {
            Refusal::NoTransactionalId => of_id(
                ErrorKind::TransactionNotFound,
                "is unknown, or was removed for being unused; start a new producer",
            ),
            Refusal::TooManyTransactionalIds => of_id(
                ErrorKind::InvalidRequest,
                "cannot be created, because its shard of the coordinator has as many ids as it may, all with open transactions; end some first",
            ),
            Refusal::Fenced => of_id(
                ErrorKind::ProducerFenced,
                "has a later producer or epoch; stop this one, and give each process an id of its own",
            ),
            Refusal::Ended => of_id(
                ErrorKind::TransactionAborted,
                "has ended that transaction, at its timeout or on request; abort it, and go on with the next",
            ),
            Refusal::Committed => of_id(
                ErrorKind::TransactionState,
                "has committed that transaction, which cannot be undone",
            ),
            Refusal::Ending => of_id(
                ErrorKind::Unavailable,
                "is still ending its last transaction; see `millrace transaction describe`",
            ),
            Refusal::NotEnlisted => of_id(
                ErrorKind::TransactionState,
                "has no open transaction with that partition or group; add it first",
            ),
            Refusal::TransactionTooWide => of_id(
                ErrorKind::InvalidRequest,
                "has as many partitions or groups in its transaction as it may; commit sooner",
            ),
            Refusal::None => of_group(
                ErrorKind::NotConfirmed,
                "gave an answer that this release does not know",
            ),
            Refusal::OtherProtocol => of_group(
                ErrorKind::InvalidRequest,
                "has members that use another protocol; stop them first, or use another group",
            ),
            Refusal::WrongEpoch | Refusal::WrongGeneration => of_group(
                ErrorKind::MemberFenced,
                "has moved on from this member's epoch; join again",
            ),
            Refusal::Rebalancing => of_group(ErrorKind::Unavailable, "is rebalancing; try again"),
            Refusal::InstanceTaken => of_group(
                ErrorKind::MemberFenced,
                "has another member with this instance id; give each process its own",
            ),
            Refusal::Subscribed => of_group(
                ErrorKind::GroupNotEmpty,
                "has members that read the topic; stop them first",
            ),
            Refusal::NoGroup => of_group(
                ErrorKind::GroupNotFound,
                "does not exist; see `millrace group list`",
            ),
            Refusal::HasMembers => of_group(
                ErrorKind::GroupNotEmpty,
                "has members; stop its consumers first",
            ),
            Refusal::NoMember => of_group(
                ErrorKind::MemberFenced,
                "no longer has this member, which left, or was silent or held on for too long; join as a new member",
            ),
            Refusal::Superseded => of_group(
                ErrorKind::MemberFenced,
                "has a later stream of this member; use that, or a member id of your own",
            ),
            Refusal::NotOwner => of_group(
                ErrorKind::NotOwner,
                "has taken a partition from this member; commit only those that it still owns",
            ),
            Refusal::SkipsAborted => of_group(
                ErrorKind::NotOwner,
                "has revoked the partition, because a transaction with its earlier records was aborted and this offset would skip them; abort, release it, and they come again",
            ),
            Refusal::SkipsPending => of_group(
                ErrorKind::Unavailable,
                "has an earlier offset of the partition in another transaction, whose records this one would skip if that is aborted; end it first",
            ),
            Refusal::TopicDeleted => of_group(
                ErrorKind::TopicNotFound,
                "knows a later topic of that name; the one that was meant has been deleted",
            ),
            Refusal::TooManyGroups => of_group(
                ErrorKind::InvalidRequest,
                "cannot be created, because its shard of the coordinator has as many groups as it may, and none is idle; stop the consumers of groups that are no longer needed",
            ),
            Refusal::TooManyMembers => of_group(
                ErrorKind::InvalidRequest,
                "has as many members as it may; run fewer consumers",
            ),
        }
    }
}
