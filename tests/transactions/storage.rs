//! Retention, compaction, catching up and repair keep what is known of transactions.

use super::*;

async fn write_and(it: &mut Transactor, verdict: v1::Verdict, records: Vec<v1::Record>) -> u64 {
    let offset = it.write_records("log", 0, records).await.unwrap();
    it.end(verdict).await.unwrap();
    offset
}

/// Puts more into the Raft log than it keeps, and nothing that a reader sees.
async fn outrun_the_log(it: &mut Transactor) {
    for _ in 0..40 {
        it.write_records("log", 0, vec![keyed("filler", &"f".repeat(1000))])
            .await
            .unwrap();
    }
    it.end(Abort).await.unwrap();
}

/// Waits until a node that is left alone serves this of `log`, up to `end`.
async fn until_held_by(cluster: &mut Cluster, id: u32, end: u64, expected: &str) {
    cluster
        .client()
        .admin()
        .trim_topic("log", 0, 0)
        .await
        .unwrap();
    cluster
        .others(id)
        .into_iter()
        .for_each(|other| cluster.kill(other));
    let api = cluster.api(id);
    eventually("it serves what it holds", async || {
        let (mut seen, mut offset) = (Vec::new(), 0);
        while offset < end {
            let response = api
                .fetch(fetch_request("log", 0, offset))
                .await
                .map_err(|error| error.message)?;
            offset = response.next_offset;
            seen.extend(values(&response.records));
        }
        assert_eq!(seen.join(" "), expected);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_catches_up_knows_what_was_aborted_and_what_is_open_even_after_a_crash_and_damage()
 {
    let mut cluster = Cluster::start_with(3, &["raft.log.bytes=1KiB"]).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    let (api, away) = (cluster.api(leader), cluster.others(leader)[0]);
    let (mut it, mut slow) = (
        Transactor::start(&api, "quick").await,
        Transactor::start(&api, "slow").await,
    );
    it.write(0, &["begun before"]).await.unwrap();
    cluster.stop(away).await;
    outrun_the_log(&mut it).await;
    write_and(&mut it, Commit, text_records(&["kept"])).await;
    slow.write(0, &["open meanwhile"]).await.unwrap();
    outrun_the_log(&mut it).await;
    cluster.bring_back(away).await;
    cluster.node(away).logs("fetched offsets").await;
    slow.end(Abort).await.unwrap();
    let end = write_and(&mut it, Commit, text_records(&["last"])).await + 2;

    cluster.kill_all();
    garble(&cluster.data_dir(away), "open meanwhile");
    cluster.launch_all().await;
    eventually("the damage is repaired", async || {
        try_read(&cluster.api(away), 0, 0, v1::Isolation::Committed).await?;
        let metrics = cluster.http(away, "GET /metrics", &[]).await;
        require(
            metrics.metric(r#"millrace_repairs_total{kind="batch"}"#),
            |it| *it > Some(0.0),
        )
    })
    .await;
    until_held_by(&mut cluster, away, end, "kept last").await;
}

#[tokio::test]
async fn compaction_waits_for_open_transactions_and_drops_aborted_records_and_markers_on_every_replica()
 {
    let mut cluster =
        Cluster::start_with(3, &["raft.log.bytes=1KiB", "compaction.interval.ms=50"]).await;
    let topic = NewTopic::new("log")
        .partitions(1)
        .config("cleanup.policy", "compact")
        .config("segment.ms", "1")
        .config("delete.retention.ms", "0");
    cluster.client().admin().create_topic(topic).await.unwrap();
    let leader = cluster.api(1).leader("log").await;
    let (api, away) = (cluster.api(leader), cluster.others(leader)[0]);
    let mut it = Transactor::start(&api, "copier").await;
    let until_stored = async |expected: &str| {
        eventually("it is compacted", async || {
            require(
                try_read(&api, 0, 0, v1::Isolation::Uncommitted).await?,
                |it| it == expected,
            )
        })
        .await
    };
    write_and(
        &mut it,
        Commit,
        vec![keyed("a", "old"), keyed("a", "1"), keyed("b", "2")],
    )
    .await;
    it.write_records("log", 0, vec![keyed("a", "undone")])
        .await
        .unwrap();
    until_stored("1=1 2=2 4=undone").await;
    assert_eq!(
        try_read(&cluster.api(away), 0, 4, v1::Isolation::Uncommitted)
            .await
            .unwrap(),
        "4=undone"
    );
    cluster.stop(away).await;

    outrun_the_log(&mut it).await;
    let last = write_and(&mut it, Commit, vec![keyed("b", "3")]).await;
    until_stored(&format!("1=1 {last}=3")).await;
    eventually("all markers but the last have gone", async || {
        let records = crate::kafka::Wire::to(&cluster, leader)
            .await
            .read_up_to(last + 2)
            .await;
        require(
            Vec::from_iter(records.iter().map(|it| it.offset as u64)),
            |it| *it == [1, last, last + 1],
        )
    })
    .await;
    cluster.bring_back(away).await;
    until_held_by(&mut cluster, away, last + 2, "1 3").await;
}

#[tokio::test]
async fn a_trim_into_a_transaction_leaves_the_rest_of_it_hidden() {
    let cluster = Cluster::start(1).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.create("log", 1).await;
    let mut it = Transactor::start(&api, "copier").await;
    write_and(&mut it, Abort, text_records(&["gone"])).await;
    for value in ["first", "second"] {
        it.write(0, &[value]).await.unwrap();
    }
    api.append("log", 0, &["behind"]).await;
    admin.trim_topic("log", 0, 3).await.unwrap();
    assert_eq!(
        try_read(&api, 0, 3, v1::Isolation::Committed)
            .await
            .unwrap(),
        ""
    );
    it.end(Abort).await.unwrap();
    until_state(&cluster, "copier", TransactionState::Aborted).await;
    assert_eq!(
        try_read(&api, 0, 3, v1::Isolation::Committed)
            .await
            .unwrap(),
        "4=behind"
    );
}
