//! What all commands share: help, exit statuses, and the options for reaching a cluster.

use std::path::Path;

use millrace_client::{Grant, Resource, Right, TopicPartition};
use rustix::process::Signal;

use crate::harness::*;

/// Each command and subcommand, with the lines of the example that ends its `--help`.
pub async fn examples() -> Vec<(String, Vec<String>)> {
    let (mut unvisited, mut found) = (vec![String::new()], Vec::new());
    while let Some(command) = unvisited.pop() {
        let help = millrace(&format!("{command} --help")).succeeds().await;
        let listed = help
            .text()
            .lines()
            .skip_while(|&line| line != "Commands:")
            .skip(1);
        let subcommands = listed
            .map_while(|line| line.split_whitespace().next())
            .filter(|&name| name != "help");
        unvisited.extend(subcommands.map(|name| format!("{command} {name}")));

        let ending = help.text().trim_end().rsplit("\n\n").next().unwrap();
        assert!(
            ending.starts_with("Example"),
            "the help of millrace{command} ends with {ending:?}"
        );
        assert_mentions(ending, &[&format!("millrace{command}")]);
        let lines = ending
            .replace("\\\n", "")
            .lines()
            .skip(1)
            .map(String::from)
            .collect();
        found.push((command.trim().to_owned(), lines));
    }
    found
}

#[tokio::test]
async fn every_help_ends_with_a_working_example() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    let path = format!(
        "{}:/usr/bin:/bin",
        Path::new(MILLRACE).parent().unwrap().display()
    );
    let examples = examples().await;
    assert!(
        examples
            .iter()
            .any(|(command, _)| command == "topic create")
    );

    for (command, lines) in examples {
        for topic in api.list().await {
            api.delete(&topic.name, "").await.unwrap();
        }
        if command.starts_with("group") {
            api.create("seen", 1).await;
            let (admin, start) = (
                cluster.client().admin(),
                (TopicPartition::new("seen", 0), 0),
            );
            admin
                .commit_offsets("email-send-group", [start])
                .await
                .unwrap();
        }
        if command.starts_with("transaction") {
            Transactor::start(&api, "mailer-1").await;
        }
        if matches!(&*command, "user delete" | "acl revoke") {
            let (admin, topic) = (
                cluster.client().admin(),
                Resource::Topic("email.send".into()),
            );
            admin
                .create_user("mailer", "a long password", true)
                .await
                .unwrap();
            admin
                .grant([Grant::new("mailer", Right::Write, topic)])
                .await
                .unwrap();
        }
        if !lines.iter().any(|line| line.contains("topic create")) {
            api.create("email.send", 3).await;
        }
        for mut line in lines {
            // These would use ports that are not the test's own, or a node or folder that it lacks, so only their arguments are checked.
            if ["serve", "dev", "bench", "check", "cluster decommission"]
                .contains(&command.as_str())
                || line.contains("--servers")
            {
                line += " --help";
            }
            shell(&line)
                .env("PATH", &path)
                .env("MILLRACE_SERVERS", cluster.servers())
                .succeeds()
                .await;
        }
    }
}

#[tokio::test]
async fn wrong_usage_exits_2_and_names_the_mistake() {
    let cluster = Cluster::unstarted(1).await;
    for (line, mistake) in [
        ("topics", "topics"),
        ("topic create", "NAME"),
        ("topic create log --partitions many", "many"),
        ("topic create log --config retention.ms", "retention.ms"),
        ("produce log --compression brotli", "brotli"),
        (
            "produce log --partition 0 --keep-partition",
            "--keep-partition",
        ),
        ("consume log --from yesterday", "yesterday"),
        ("cluster status --timeout soon", "soon"),
        ("cluster status --servers no-port", "no-port"),
    ] {
        let output = cluster.cli(line).exits(2).await;
        output.complains_of(&[mistake]);
        assert_eq!(output.text(), "");
    }
}

#[tokio::test]
async fn a_misspelt_topic_exits_1_and_suggests_the_nearest() {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("email.send", 1).await;
    for command in ["topic describe", "produce", "consume"] {
        let output = cluster
            .cli(command)
            .arg("email.snd")
            .input("hello\n")
            .exits(1)
            .await;
        output.complains_of(&[r#"topic "email.snd" does not exist; did you mean "email.send"?"#]);
        assert_eq!(output.text(), "");
    }
}

#[tokio::test]
async fn a_cluster_that_cannot_be_reached_exits_1_and_names_the_address() {
    let cluster = Cluster::unstarted(1).await;
    cluster
        .cli("topic list --timeout 500ms")
        .exits(1)
        .await
        .complains_of(&[&cluster.address(1)]);
}

#[tokio::test]
async fn the_timeout_bounds_a_request_to_a_node_that_hangs() {
    let mut cluster = Cluster::start(1).await;
    cluster.node(1).signal(Signal::STOP);
    cluster
        .cli("topic list --timeout 500ms")
        .exits(1)
        .await
        .complains_of(&[&cluster.address(1)]);
}

#[tokio::test]
async fn client_options_go_before_or_after_the_verb_and_any_live_server_will_do() {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", 1).await;
    let (live, dead) = (cluster.address(1), cluster.address(2));
    let options = format!("--servers {dead},{live} --json --timeout 30s");
    for line in [
        format!("{options} topic list"),
        format!("topic {options} list"),
        format!("topic list {options}"),
    ] {
        let output = millrace(&line)
            .env("MILLRACE_SERVERS", &dead)
            .succeeds()
            .await;
        assert_eq!(output.json()[0]["name"], "log");
    }
}
