//! What each HTTP route needs.

use futures_util::FutureExt;
use millrace_client::Right::{Create, Describe, Read, Write};

use super::walk::*;
use super::{Locked, PASSWORD, basic};

/// A good answer must have `words`.
fn rule(line: &str, needs: Needs, words: &'static str) -> Rule {
    let name = Vec::from_iter(line.split([' ', '?']).take(2)).join(" ");
    let line = line.to_owned();
    let attempt: Attempt = Box::new(move |cluster, user| {
        let (line, header) = (
            line.clone(),
            user.map(|it| format!("authorization: {}", basic(it, PASSWORD))),
        );
        let outcome = async move {
            let answer = cluster.http(1, &line, header.as_deref().as_slice()).await;
            match answer.status {
                401 => Outcome::NoLogin,
                200 if answer.body.contains(words) => Outcome::Passed,
                200 | 403 => Outcome::Denied,
                _ => panic!("{line}: {answer:?}"),
            }
        };
        outcome.boxed_local()
    });
    Rule {
        name,
        needs,
        attempt,
    }
}

#[tokio::test]
async fn every_http_route_has_a_rule_and_keeps_to_it() {
    let offered = Vec::from_iter(
        millrace_http::routes()
            .iter()
            .map(|(method, path)| format!("{method} {path}")),
    );
    let is_file = |line: &&String| [".js", ".css", ".svg"].iter().any(|it| line.ends_with(it));
    let mut rules = Vec::from_iter(
        offered
            .iter()
            .filter(is_file)
            .map(|line| rule(line, Needs::Nothing, "")),
    );
    rules.extend([
        rule("GET /", Needs::Nothing, "Millrace"),
        rule("GET /healthz", Needs::Nothing, "alive"),
        rule("GET /readyz", Needs::Nothing, "ready"),
        rule("GET /api/login", login(), "ticket"),
        rule("POST /api/logout", login(), ""),
        rule("GET /metrics", on_cluster(Describe), "millrace_ready"),
        rule("GET /api/cluster", on_cluster(Describe), "nodes"),
        rule("GET /api/topics", on_topic(Describe, TOPIC), TOPIC),
        rule(
            &format!("GET /api/topic?name={TOPIC}"),
            on_topic(Describe, TOPIC),
            "offsets",
        ),
        rule(
            &format!("GET /api/records?topic={TOPIC}&partition=0"),
            on_topic(Read, TOPIC),
            "base64",
        ),
        rule(
            &format!(r#"POST /api/records {{"topic": "{TOPIC}"}}"#),
            on_topic(Write, TOPIC),
            "offset",
        ),
        rule(
            "GET /api/transactions",
            on_transaction(Describe, OPEN, on_topic(Describe, TOPIC)),
            TOPIC,
        ),
        rule(
            &format!("GET /api/transaction?name={OPEN}"),
            on_transaction(Describe, OPEN, on_topic(Describe, TOPIC)),
            TOPIC,
        ),
        rule("GET /api/groups", on_group(Describe, GROUP), GROUP),
        rule(
            &format!("GET /api/group?name={GROUP}"),
            on_both(Describe, GROUP, Describe),
            TOPIC,
        ),
        rule(
            &format!(r#"POST /api/topics {{"name": "{NEW}"}}"#),
            on_topic(Create, NEW),
            NEW,
        ),
    ]);
    walk(
        &Locked::start(1).await,
        offered.into_iter().collect(),
        rules,
    )
    .await;
}
