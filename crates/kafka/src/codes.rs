//! Kafka's error codes for the broker's failures.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::groups::{Failure, Refusal};
use millrace_broker::{Error, ErrorKind};

/// An error code, with a message for the responses that have a field for one.
#[derive(Clone, Debug)]
pub struct Refused(pub ResponseError, pub Option<String>);

impl Refused {
    pub fn new(code: ResponseError, message: impl ToString) -> Self {
        Self(code, Some(message.to_string()))
    }

    /// A failure of an administrator's request. `invalid` is the code for a request that could never succeed.
    pub fn of_admin(error: impl Into<Error>, invalid: ResponseError) -> Self {
        let error = error.into();
        let code = match error.kind {
            ErrorKind::InvalidRequest => invalid,
            // The client then asks another node.
            ErrorKind::Unavailable | ErrorKind::Overloaded => NotController,
            _ => of_partition(&error),
        };
        Self::new(code, error)
    }
}

impl From<ResponseError> for Refused {
    fn from(code: ResponseError) -> Self {
        Self(code, None)
    }
}

/// The code and the message fields of a response.
pub fn fields<T>(result: &Result<T, Refused>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(Refused(code, message)) => (code.code(), message.clone().map(text)),
    }
}

pub fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

/// Only `RequestTimedOut` and `NotEnoughReplicasAfterAppend` leave a write's outcome open.
pub fn of_partition(error: &Error) -> ResponseError {
    match error.kind {
        ErrorKind::TopicNotFound | ErrorKind::PartitionNotFound => UnknownTopicOrPartition,
        ErrorKind::TopicExists => TopicAlreadyExists,
        ErrorKind::OffsetOutOfRange | ErrorKind::Skipped => OffsetOutOfRange,
        ErrorKind::InvalidBatch | ErrorKind::Draining => InvalidRecord,
        ErrorKind::InvalidTimestamp => InvalidTimestamp,
        ErrorKind::CorruptBatch => CorruptMessage,
        ErrorKind::TooLarge => MessageTooLarge,
        ErrorKind::OutOfOrderSequence | ErrorKind::StaleSequence => OutOfOrderSequenceNumber,
        ErrorKind::UnknownProducer => UnknownProducerId,
        ErrorKind::ProducerFenced | ErrorKind::TransactionAborted => InvalidProducerEpoch,
        ErrorKind::TransactionNotFound => InvalidProducerIdMapping,
        ErrorKind::TransactionState => InvalidTxnState,
        ErrorKind::Unavailable | ErrorKind::Overloaded => NotLeaderOrFollower,
        // Every client takes this to mean that nothing was stored, and tries again.
        ErrorKind::TooFewInSync | ErrorKind::MayBeLate => NotEnoughReplicas,
        ErrorKind::TooFewCopies => NotEnoughReplicasAfterAppend,
        ErrorKind::NotConfirmed => RequestTimedOut,
        ErrorKind::Damaged | ErrorKind::DiskFull => KafkaStorageError,
        ErrorKind::Unauthenticated => SaslAuthenticationFailed,
        ErrorKind::TopicDenied => TopicAuthorizationFailed,
        ErrorKind::GroupDenied => GroupAuthorizationFailed,
        ErrorKind::TransactionDenied => TransactionalIdAuthorizationFailed,
        ErrorKind::ClusterDenied => ClusterAuthorizationFailed,
        ErrorKind::ResizeUndone => BrokerNotAvailable,
        ErrorKind::InvalidRequest
        | ErrorKind::LayoutChanged
        | ErrorKind::UserNotFound
        | ErrorKind::UserExists
        | ErrorKind::GrantNotFound
        | ErrorKind::GroupNotFound
        | ErrorKind::GroupNotEmpty
        | ErrorKind::MemberFenced
        | ErrorKind::NotOwner => InvalidRequest,
    }
}

/// A producer that is told of an overload should back off, and not look for another leader. Consumers know no such code.
pub fn of_write(error: &Error) -> ResponseError {
    match error.kind {
        ErrorKind::Overloaded => NotEnoughReplicas,
        _ => of_partition(error),
    }
}

/// A group's failure, in the codes of the classic protocol and of administrators' requests.
pub fn of_group(failure: &Failure) -> ResponseError {
    match failure {
        Failure::Failed(error) => match error.kind {
            ErrorKind::InvalidRequest => InvalidGroupId,
            ErrorKind::GroupNotFound => GroupIdNotFound,
            ErrorKind::GroupNotEmpty => NonEmptyGroup,
            ErrorKind::MayBeLate => CoordinatorLoadInProgress,
            _ if error.is_retriable() => CoordinatorNotAvailable,
            _ => of_partition(error),
        },
        Failure::Refused(refusal) => match refusal {
            Refusal::NoGroup => GroupIdNotFound,
            Refusal::HasMembers => NonEmptyGroup,
            Refusal::NoMember | Refusal::Superseded => UnknownMemberId,
            Refusal::WrongEpoch => StaleMemberEpoch,
            Refusal::TopicDeleted => UnknownTopicOrPartition,
            // Kafka has no limit on the number of groups.
            Refusal::TooManyGroups => PolicyViolation,
            Refusal::TooManyMembers => GroupMaxSizeReached,
            Refusal::OtherProtocol => InconsistentGroupProtocol,
            Refusal::WrongGeneration => IllegalGeneration,
            Refusal::Rebalancing => RebalanceInProgress,
            Refusal::InstanceTaken => FencedInstanceId,
            Refusal::Subscribed => GroupSubscribedToTopic,
            // These never get here: a commit's `NotOwner` is translated first, and a transactional id's refusals come as errors.
            Refusal::None
            | Refusal::NotOwner
            | Refusal::NoTransactionalId
            | Refusal::TooManyTransactionalIds
            | Refusal::Fenced
            | Refusal::Ended
            | Refusal::Committed
            | Refusal::Ending
            | Refusal::NotEnlisted
            | Refusal::TransactionTooWide
            | Refusal::SkipsAborted
            | Refusal::SkipsPending => UnknownServerError,
        },
    }
}

/// `knows_fenced` is whether the request's version has `ProducerFenced`.
pub fn of_transaction(error: &Error, knows_fenced: bool) -> ResponseError {
    match of_partition(error) {
        // After this code a client asks again on the same connection.
        _ if error.kind == ErrorKind::MayBeLate => ConcurrentTransactions,
        _ if error.is_retriable() => CoordinatorNotAvailable,
        InvalidProducerEpoch if knows_fenced => ProducerFenced,
        other => other,
    }
}

pub fn group_code(failure: impl Into<Failure>) -> ResponseError {
    of_group(&failure.into())
}

pub fn text<T: From<StrBytes>>(text: impl Into<String>) -> T {
    StrBytes::from_string(text.into()).into()
}
