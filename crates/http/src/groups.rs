//! Consumer groups, and how far behind they are.

use axum::extract::Query;
use axum::{Extension, Json};
use millrace_broker::groups::{Description, Listing, Phase};
use millrace_broker::{Access, Error};
use serde_json::{Value, json};

use crate::reply::Reply;
use crate::topics::ByName;

const MAX_LISTED: usize = 2000;
/// How many of its last lags go with each group in a list.
const LISTED_LAGS: usize = 36;

fn summary(access: &Access, group: &Description, lags: usize) -> Result<Value, Error> {
    let state = match group.phase() {
        Phase::Empty => "empty",
        Phase::Rebalancing => "rebalancing",
        Phase::Stable => "stable",
    };
    let mut history = access.cluster().lag_history(&group.name)?;
    history.drain(..history.len().saturating_sub(lags));
    let summary = json!({"name": group.name, "state": state, "member_count": group.member_count, "history": history});
    Ok(summary)
}

pub async fn list(Extension(access): Extension<Access>) -> Reply {
    let listing = Listing::after("", MAX_LISTED + 1);
    let groups = access.groups().list(listing).await?;
    let listed = groups.iter().take(MAX_LISTED);
    let listed = listed.map(|group| summary(&access, group, LISTED_LAGS));
    let reply = json!({"groups": listed.collect::<Result<Value, _>>()?, "is_cut_short": groups.len() > MAX_LISTED});
    Ok(Json(reply))
}

pub async fn describe(
    Extension(access): Extension<Access>,
    Query(ByName { name }): Query<ByName>,
) -> Reply {
    let group = access.groups().describe_group(&name, false).await?;
    let members = group.members.iter().map(|member| {
        let partitions = member.partitions.iter().map(|it| json!([it.topic.name, it.partition]));
        json!({"id": member.id, "client_id": member.client_id, "partitions": partitions.collect::<Value>()})
    });
    let offsets = group.progress.iter().map(|it| {
        let lag = it.lag.map(|it| it.records);
        let removed_unread = it.lag.map_or(0, |it| it.removed_unread);
        json!({"topic": it.partition.topic.name, "partition": it.partition.partition, "committed": it.committed, "end": it.end, "lag": lag, "removed_unread": removed_unread, "waiting_for": it.waiting_for})
    });
    Ok(Json(json!({
        "summary": summary(&access, &group.summary, usize::MAX)?,
        "coordinator": group.coordinator.0,
        "members": members.collect::<Value>(),
        "offsets": offsets.collect::<Value>(),
    })))
}
