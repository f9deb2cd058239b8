//! A published stream: numbered records in, and the count of those that are stored out.

use futures_util::{Stream, StreamExt, stream};
use millrace_broker::{Access, Error, Interruption, Publication, ReceiveBudget};
use millrace_proto::v1::{Outcome, PublishRequest, PublishResponse};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::convert;
use crate::streams::{self, KEEPALIVE, Messages};

pub fn stream(
    access: Access,
    receive_budget: ReceiveBudget,
    requests: Messages<(PublishRequest, usize)>,
) -> impl Stream<Item = Result<PublishResponse, Status>> {
    let (acknowledged, progress) = watch::channel(0);
    // A task of its own goes on storing, and so frees memory, even if the client reads no answers.
    let publishing = AbortOnDropHandle::new(tokio::spawn(async move {
        let messages = streams::readable(requests).map(|message| {
            let (request, bytes) = message?;
            Ok(Publication {
                memory: receive_budget.hold(bytes + convert::decoded_bytes(&request.records)),
                topic: request.topic,
                producer_id: request.producer_id,
                sequence: request.sequence,
                records: convert::read_records(request.records),
            })
        });
        let records = access.records();
        records
            .publish(messages, &receive_budget, &acknowledged)
            .await
    }));
    let answers = stream::unfold(progress, |mut progress| async {
        timeout(KEEPALIVE, progress.changed())
            .await
            .unwrap_or(Ok(()))
            .ok()?;
        let acknowledged = *progress.borrow_and_update();
        Some((Ok(PublishResponse { acknowledged }), progress))
    });
    let failure = stream::once(publishing).filter_map(|ended| async {
        let stopped = Interruption {
            error: Error::stopping(),
            is_in_doubt: true,
        };
        Some(Err(status(ended.unwrap_or(Err(stopped)).err()?)))
    });
    answers.chain(failure)
}

fn status(Interruption { error, is_in_doubt }: Interruption) -> Status {
    let mut error = convert::error(error);
    if is_in_doubt {
        error.set_outcome(Outcome::Unknown);
    }
    error.into()
}
