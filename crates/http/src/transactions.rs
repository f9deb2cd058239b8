//! Unfinished transactions, and what they hold up.

use axum::extract::Query;
use axum::{Extension, Json};
use millrace_broker::Access;
use millrace_broker::groups::Listing;
use millrace_broker::transactions::Transaction;
use millrace_record::now_ms;
use serde_json::{Value, json};

use crate::reply::Reply;
use crate::topics::ByName;

const MAX_LISTED: usize = 2000;

fn summary(it: &Transaction) -> Value {
    json!({
        "name": it.holder.transactional_id,
        "state": it.phase.to_string(),
        "age_ms": it.started_ms.map(|at| (now_ms() - at).max(0)),
        "timeout_ms": it.timeout.as_millis() as u64,
        "topics": Value::from_iter(it.topics.iter().map(|enlisted| enlisted.name.as_str())),
        "groups": it.groups,
    })
}

pub async fn list(Extension(access): Extension<Access>) -> Reply {
    let listing = Listing::after("", MAX_LISTED + 1);
    let all = access.transactions().list(listing, true).await?;
    let listed = Value::from_iter(all.iter().take(MAX_LISTED).map(summary));
    Ok(Json(
        json!({"transactions": listed, "is_cut_short": all.len() > MAX_LISTED}),
    ))
}

pub async fn describe(
    Extension(access): Extension<Access>,
    Query(ByName { name }): Query<ByName>,
) -> Reply {
    let found = access.transactions().transaction(&name).await?;
    let holdups = access.transactions().holdups(&found).await?.into_iter();
    let partitions = holdups.map(|it| json!({"topic": it.topic, "partition": it.partition, "first": it.first_offset, "end": it.end}));
    Ok(Json(
        json!({"summary": summary(&found), "partitions": Value::from_iter(partitions)}),
    ))
}
