//! The cluster's health and traffic.

use axum::{Extension, Json};
use millrace_broker::{Access, Error, Load, NodeStatus};
use serde_json::{Value, json};

use crate::reply::Reply;

pub async fn overview(Extension(access): Extension<Access>) -> Reply {
    let status = access.cluster().status().await?;
    let node = |node: &NodeStatus| {
        Ok(json!({
            "id": node.id.0,
            "address": node.address,
            "version": node.version,
            "rack": node.rack,
            "up": node.up,
            "full": node.full,
            "leaving": node.leaving,
            "leaders": node.leaders,
            "replicas": node.replicas,
            "load": access.cluster().load(node.id)?.map(load),
        }))
    };
    let history = access.cluster().load_history()?.into_iter();
    let history = history.map(|(at, it)| {
        json!([
            at,
            it.written_records_per_second,
            it.written_bytes_per_second,
            it.read_bytes_per_second
        ])
    });
    Ok(Json(json!({
        "id": status.id,
        "problems": status.problems,
        "warnings": status.warnings,
        "nodes": status.nodes.iter().map(node).collect::<Result<Value, Error>>()?,
        "history": history.collect::<Value>(),
    })))
}

fn load(load: Load) -> Value {
    json!({
        "written": load.written_bytes_per_second,
        "read": load.read_bytes_per_second,
        "stored": load.journal_bytes,
        "free": load.disk_free_bytes,
        "size": load.disk_size_bytes,
    })
}
