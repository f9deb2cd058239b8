//! Every command works on a cluster that has TLS and logins.

use std::collections::BTreeSet;

use millrace_client::TransactionOptions;

use super::Locked;
use crate::cli::conventions::examples;

/// These commands talk to no running cluster.
const OFFLINE: [&str; 5] = ["serve", "dev", "check", "tls create", "completions"];
/// Each other command with its arguments, in an order in which all succeed.
const SCRIPT: &[(&str, &str)] = &[
    ("topic create", "log --partitions 2 --replicas 1"),
    ("topic alter", "log --replicas 2"),
    ("topic list", ""),
    ("topic describe", "log"),
    ("produce", "log"),
    ("consume", "log --until-end"),
    ("consume", "log --group readers --until-end"),
    ("group list", ""),
    ("group describe", "readers"),
    ("group reset", "readers --topic log --to start --yes"),
    ("group delete", "readers --yes"),
    ("topic trim", "log --partition 0 --before 0 --yes"),
    ("topic discard", "log --partition 0 --offset 0 --yes"),
    ("topic resize", "log --partitions 3"),
    ("transaction list", "--all"),
    ("transaction describe", "mailer-1"),
    ("transaction abort", "mailer-1 --yes"),
    ("user create", "mailer"),
    ("user list", ""),
    ("acl grant", "mailer read --topic log"),
    ("acl list", ""),
    ("acl revoke", "mailer read --topic log"),
    ("user delete", "mailer --yes"),
    ("bench", "--partitions 1 --duration 100ms --rate 100"),
    ("cluster status", ""),
    ("cluster balance", ""),
    ("cluster recover", "--yes"),
    ("cluster decommission", "3 --yes"),
    ("topic delete", "log --yes"),
];

#[tokio::test]
async fn every_command_works_on_a_locked_cluster() {
    let all = Vec::from_iter(examples().await.into_iter().map(|(command, _)| command));
    let has_verbs = |command: &str| {
        command.is_empty() || all.iter().any(|it| it.starts_with(&format!("{command} ")))
    };
    let listed = SCRIPT.iter().map(|(command, _)| *command).chain(OFFLINE);
    assert_eq!(
        BTreeSet::from_iter(all.iter().map(String::as_str).filter(|it| !has_verbs(it))),
        BTreeSet::from_iter(listed),
        "a new command belongs in SCRIPT"
    );

    let locked = Locked::unstarted(3, true).await.launched().await;
    let client = locked.client_of(1, "admin");
    let _producer = client
        .transactional_producer("mailer-1", TransactionOptions::default())
        .await
        .unwrap();
    for (command, arguments) in SCRIPT {
        let line = format!("{command} {arguments} --timeout 10s");
        let run = locked.cli("admin", &line).input("a record or a password\n");
        run.succeeds().await;
    }
    let status = locked.admin().cluster_status().await.unwrap();
    assert_eq!(Vec::from_iter(status.nodes.iter().map(|it| it.id)), [1, 2]);
}
