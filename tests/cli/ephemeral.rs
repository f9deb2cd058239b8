//! `dev --ephemeral`.

use std::collections::BTreeSet;
use std::net::TcpStream;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::*;

fn dev(options: &str, temporary: &TempDir) -> Command {
    millrace(&format!("dev --ephemeral --json {options}")).env("TMPDIR", temporary.path())
}

async fn announced(dev: &Process) -> Value {
    dev.printed_lines(1).await.json()
}

fn servers(line: &Value) -> Vec<&str> {
    line["servers"].as_str().unwrap().split(',').collect()
}

fn folders(temporary: &TempDir) -> usize {
    temporary.path().read_dir().unwrap().count()
}

fn kill_node(line: &Value, index: usize) {
    let pid = line["nodes"][index]["pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
}

async fn until_nothing_is_left(line: &Value, temporary: &TempDir) {
    eventually("the nodes and their folder are gone", async || {
        let listening = servers(line)
            .into_iter()
            .filter(|it| TcpStream::connect(it).is_ok());
        require((listening.count(), folders(temporary)), |&it| it == (0, 0))
    })
    .await;
}

#[tokio::test]
async fn the_line_says_where_every_front_is_once_the_topics_can_be_written() {
    let temporary = TempDir::new().unwrap();
    let mut dev = dev("--topic orders:4 --topic plain", &temporary).spawn();
    let line = announced(&dev).await;
    let api = Api::new(servers(&line)[0]);
    assert_eq!(api.append("orders", 3, &["tea"]).await, 0);
    assert_eq!(api.end_offsets("plain").await, [0, 0, 0]);
    TcpStream::connect(line["kafka"].as_str().unwrap()).unwrap();
    let console = line["console"].as_str().unwrap();
    TcpStream::connect(console.strip_prefix("http://").unwrap()).unwrap();
    assert_eq!(
        (&line["nodes"][0]["id"], folders(&temporary)),
        (&1.into(), 1)
    );

    dev.signal(Signal::TERM);
    assert_eq!(dev.exits(0).await.json_lines(), [line]);
    assert_eq!(folders(&temporary), 0);
}

#[tokio::test]
async fn nothing_is_left_if_the_parent_is_killed() {
    let temporary = TempDir::new().unwrap();
    let script = format!("'{}' dev --ephemeral --json; echo", tested_binary());
    let parent = shell(&script).env("TMPDIR", temporary.path()).spawn();
    let line = announced(&parent).await;
    kill_process(parent.pid(), Signal::KILL).unwrap();
    until_nothing_is_left(&line, &temporary).await;
}

#[tokio::test]
async fn a_cluster_outlives_a_node_and_leaves_nothing_even_if_dev_is_killed() {
    let temporary = TempDir::new().unwrap();
    let mut dev = dev("--nodes 3 --topic log:1", &temporary).spawn();
    let line = announced(&dev).await;
    kill_node(&line, 0);
    let on_cluster =
        |command| millrace(&format!("{command} --servers {}", servers(&line).join(",")));
    on_cluster("produce log").input("kept\n").succeeds().await;
    assert_eq!(
        on_cluster("consume log --until-end")
            .succeeds()
            .await
            .text(),
        "kept\n"
    );
    dev.kill();
    until_nothing_is_left(&line, &temporary).await;
}

#[tokio::test]
async fn the_next_one_removes_a_folder_whose_processes_were_all_killed() {
    let temporary = TempDir::new().unwrap();
    let mut first = dev("", &temporary).spawn();
    kill_node(&announced(&first).await, 0);
    first.logs("has stopped").await;
    first.kill();
    assert_eq!(folders(&temporary), 1);
    let second = dev("", &temporary).spawn();
    announced(&second).await;
    assert_eq!(folders(&temporary), 1);
}

#[tokio::test]
async fn brokers_that_start_together_share_nothing() {
    let temporary = TempDir::new().unwrap();
    let mut all = Vec::from_iter((0..8).map(|_| dev("--topic log:1", &temporary).spawn()));
    let lines = join_all(all.iter().map(announced)).await;
    let addresses = BTreeSet::from_iter(lines.iter().map(|line| servers(line)[0]));
    assert_eq!(addresses.len(), all.len());
    for address in addresses {
        assert_eq!(Api::new(address).append("log", 0, &["first"]).await, 0);
    }
    for dev in &mut all {
        dev.signal(Signal::TERM);
        dev.exits(0).await;
    }
}

#[tokio::test]
async fn a_mistake_is_named_and_leaves_nothing() {
    let temporary = TempDir::new().unwrap();
    for (options, status, words) in [
        ("--dir data", 2, "--dir"),
        ("--topic orders:none", 2, "orders:4"),
        ("--topic a/b", 2, "a/b"),
        ("--topic orders:99999", 1, "max.topic.partitions"),
    ] {
        dev(options, &temporary)
            .exits(status)
            .await
            .complains_of(&[words]);
        assert_eq!(folders(&temporary), 0);
    }
}
