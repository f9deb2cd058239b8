//! Backups, and the loss of a majority.

use super::*;

#[tokio::test]
async fn copies_of_every_stopped_node_restore_the_cluster() {
    let mut cluster = with_a_commit(Cluster::unstarted(3).await, 1).await;
    let backup = tempfile::tempdir().unwrap();
    let folders = cluster.data_dir(1).with_file_name("");
    let script = |script| {
        shell(script)
            .env("NODES", &folders)
            .env("BACKUP", backup.path())
    };
    cluster.stop_all().await;
    script(r#"cp -a "$NODES"/node-* "$BACKUP""#)
        .succeeds()
        .await;
    cluster.launch_all().await;
    cluster.api(1).delete("seen", "").await.unwrap();

    cluster.stop_all().await;
    script(r#"rm -r "$NODES"/node-* && cp -a "$BACKUP"/node-* "$NODES""#)
        .succeeds()
        .await;
    cluster.launch_all().await;
    assert_eq!(cluster.api(2).read_values("seen").await, [["a", "b"]]);
    assert_commit_is_kept(&cluster).await;
}

#[tokio::test]
async fn a_topic_is_saved_to_a_file_while_it_serves_and_loaded_elsewhere() {
    let (cluster, other) = (Cluster::with_log(2).await, Cluster::start(1).await);
    cluster.api(1).deal("log", 2, 0..6).await;
    let saved = cluster
        .cli("consume log --json --until-end")
        .succeeds()
        .await;
    other.api(1).create("log", 2).await;
    other
        .cli("produce log --format jsonl --keep-partition")
        .input(saved.stdout)
        .succeeds()
        .await;
    assert_eq!(
        other.api(1).read("log").await,
        cluster.api(1).read("log").await
    );
}

#[tokio::test]
async fn one_survivor_is_recovered_above_every_offset_and_the_cluster_is_rebuilt_around_it() {
    let mut cluster = with_a_commit(Cluster::unstarted(3).await, 1).await;
    cluster
        .cli("topic create solo --replicas 1")
        .succeeds()
        .await;
    cluster.api(3).append("log", 0, &["kept"]).await;
    cluster.api(3).read("log").await;
    cluster.stop(3).await;
    cluster.cli("produce log").input("lost\n").succeeds().await;
    cluster.kill(1);
    cluster.wipe(2);
    cluster.launch(3);
    let id = cluster.api(3).status().await.id;
    cluster.launch(2);
    cluster.node(2).logs("no majority").await;

    let survivor = cluster.address(3);
    let cli = |line: &str| millrace(line).env("MILLRACE_SERVERS", &survivor);
    cli("cluster recover")
        .exits(2)
        .await
        .complains_of(&["[1, 2]", "--yes"]);
    let report = cli("cluster recover --yes --json").succeeds().await.json();
    assert_eq!(report["lost_nodes"], serde_json::json!([1, 2]));
    assert_eq!(
        cli("consume log --until-end").succeeds().await.text(),
        "kept\n"
    );
    let stored = cli("produce log --json")
        .input("new\n")
        .succeeds()
        .await
        .json();
    assert!(stored["offset"].as_u64() > Some(1_000_000), "{stored}");
    for partition in 0..3 {
        cli(&format!("produce solo --partition {partition}"))
            .input("x\n")
            .succeeds()
            .await;
    }
    assert_eq!(
        cli("consume seen --group workers --until-end")
            .succeeds()
            .await
            .text(),
        "b\n"
    );

    cluster
        .serve(1, &[])
        .exits(0)
        .await
        .complains_of(&["no longer a member"]);
    std::fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    cluster.bring_back(1).await;
    cluster.kill(3);
    assert_eq!(cluster.api(1).status().await.id, id);
    assert_eq!(
        cluster.printed("consume log --until-end").await,
        "kept\nnew\n"
    );
}

#[tokio::test]
async fn of_two_survivors_the_one_with_more_is_gone_on_from() {
    let mut cluster = Cluster::start(5).await;
    cluster
        .cli("topic create log --partitions 1 --replicas 5")
        .succeeds()
        .await;
    cluster.stop(2).await;
    cluster.api(1).create("later", 1).await;
    cluster
        .cli("produce log")
        .input("only node 1 has this\n")
        .succeeds()
        .await;
    cluster
        .api(1)
        .partitions_when("log", "node 1 has it", |it| it.in_sync.contains(&1))
        .await;
    cluster.api(1).read("log").await;
    [3, 4, 5].into_iter().for_each(|id| cluster.kill(id));
    // Or it would still lead, and fill node 2 in.
    cluster.stop(1).await;
    cluster.launch(1);
    cluster.launch(2);
    for id in [1, 2] {
        cluster
            .api(id)
            .status_when("both are up", |it| it.nodes[..2].iter().all(|it| it.up))
            .await;
    }

    let wrong = cluster.client().admin().recover(&[3, 4]).await.unwrap_err();
    assert_mentions(&wrong.to_string(), &["node 5 is down"]);
    cluster
        .cli("cluster recover --yes")
        .env("MILLRACE_SERVERS", cluster.address(2))
        .succeeds()
        .await;
    cluster.healthy_as(&[1, 2]).await;
    assert_eq!(cluster.api(1).list().await.len(), 2);
    assert_eq!(
        cluster.printed("consume log --until-end").await,
        "only node 1 has this\n"
    );
    assert_eq!(cluster.client().admin().recover(&[]).await, Ok(0));
}
