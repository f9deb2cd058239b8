//! The library as an application sees it.

use millrace_embedded::Cluster;
use millrace_embedded::client::{Client, ErrorCode, NewTopic, ProducerOptions, Record, StartAt};

async fn write(client: &Client, value: &'static str) {
    let topic = NewTopic::new("log").partitions(1).if_not_exists(true);
    client.admin().create_topic(topic).await.unwrap();
    let producer = client.producer("log", ProducerOptions::default()).await;
    let producer = producer.unwrap();
    let delivery = producer.send(Record::new(value)).await.unwrap();
    delivery.await.unwrap();
}

async fn assert_holds(client: &Client, values: &[&'static str]) {
    let mut reader = client.reader("log", 0, StartAt::Offset(0)).await.unwrap();
    for &value in values {
        assert_eq!(reader.next().await.unwrap().value, Some(value.into()));
    }
}

#[tokio::test]
async fn a_later_cluster_in_the_same_folder_has_the_records() {
    for nodes in [1, 3] {
        let dir = tempfile::tempdir().unwrap();
        let builder = Cluster::builder().nodes(nodes).dir(dir.path());
        let cluster = builder.clone().start().await.unwrap();
        write(&cluster.client(), "stopped").await;
        cluster.stop().await.unwrap();

        let cluster = builder.clone().start().await.unwrap();
        write(&cluster.client(), "dropped").await;
        drop(cluster);

        let cluster = builder.start().await.unwrap();
        assert_holds(&cluster.client(), &["stopped", "dropped"]).await;
    }
}

#[tokio::test]
async fn a_cluster_serves_while_each_node_in_turn_is_stopped() {
    let mut cluster = Cluster::builder().nodes(3).start().await.unwrap();
    let client = cluster.client();
    write(&client, "0").await;
    for (id, value) in [(1, "1"), (2, "2"), (3, "3")] {
        cluster.stop_node(id).await.unwrap();
        write(&client, value).await;
        cluster.start_node(id).await.unwrap();
    }
    assert_holds(&client, &["0", "1", "2", "3"]).await;
}

#[tokio::test]
async fn a_locked_cluster_lets_in_its_own_client_and_no_stranger() {
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "correct horse\n").unwrap();
    let path = password.path().to_str().unwrap();
    let builder = Cluster::builder().set("auth.admin.password.file", path);
    let cluster = builder.start().await.unwrap();
    write(&cluster.client(), "mine").await;
    let refusal = Client::new([cluster.servers()]).admin().list_topics().await;
    assert_eq!(refusal.unwrap_err().code(), ErrorCode::Unauthenticated);
}

#[tokio::test]
async fn a_mistake_is_named_with_its_fix() {
    let dir = tempfile::tempdir().unwrap();
    let in_dir = Cluster::builder().dir(dir.path());
    let mut running = in_dir.clone().start().await.unwrap();
    for (builder, words) in [
        (in_dir, "another cluster is using"),
        (Cluster::builder().nodes(0), "give 1 to 15"),
        (Cluster::builder().set("cache.byte", "1"), "did you mean"),
        (
            Cluster::builder().set("listen", "127.0.0.1:1"),
            "chooses listen itself",
        ),
    ] {
        let message = builder.start().await.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    let message = running.stop_node(2).await.unwrap_err().to_string();
    assert!(message.contains("from 1 to 1"), "{message}");
}
