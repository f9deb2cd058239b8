//! `dev`.

use std::net::TcpListener;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::*;

/// The ports and the folder for runs of `dev`.
struct Site {
    ports: Ports,
    folder: TempDir,
}

impl Site {
    async fn new() -> Self {
        // The space checks that paths are passed on whole.
        Self {
            ports: Ports::claim().await,
            folder: TempDir::with_prefix("millrace dev").unwrap(),
        }
    }

    fn dev(&self) -> Command {
        millrace(&format!("dev --port-offset {} --dir", self.ports.offset)).arg(self.folder.path())
    }

    /// Starts `dev`, and returns it with the guide that it prints once the cluster is ready.
    async fn start(&self) -> (Process, String) {
        let dev = self.dev().spawn();
        let printed = async || {
            require(dev.output().text().to_owned(), |text| {
                text.contains("Ctrl-C")
            })
        };
        let guide = eventually("dev prints its guide", printed).await;
        (dev, guide)
    }

    fn api(&self, id: u32) -> Api {
        Api::new(&self.ports.address(id, Listener::Grpc).to_string())
    }
}

/// Runs the one command in the guide that has `words`.
async fn run_printed(guide: &str, words: &str) -> Output {
    let found: Vec<_> = guide
        .lines()
        .filter(|line| line.starts_with("  ") && line.contains(words))
        .collect();
    assert_eq!(found.len(), 1, "{words:?} in {guide}");
    shell(found[0])
        .env("PATH", "/usr/bin:/bin")
        .succeeds()
        .await
}

#[tokio::test]
async fn the_printed_commands_run_as_printed() {
    let site = Site::new().await;
    let (mut dev, guide) = site.start().await;
    for id in 1..=3 {
        assert_mentions(
            &guide,
            &[&site.ports.address(id, Listener::Grpc).to_string()],
        );
    }
    run_printed(&guide, " topic create ").await;
    run_printed(&guide, " produce ").await;
    assert_eq!(run_printed(&guide, " consume ").await.text(), "hello\n");

    run_printed(&guide, "kill -9 ").await;
    site.api(1)
        .status_when("node 3 is down", |status| !status.nodes[2].up)
        .await;
    run_printed(&guide, " produce ").await;
    assert_eq!(
        run_printed(&guide, " consume ").await.text(),
        "hello\nhello\n"
    );

    run_printed(&guide, "kill -USR1 ").await;
    site.api(3)
        .status_when("node 3 is back", |status| status.healthy)
        .await;
    run_printed(&guide, " cluster status ").await;

    dev.signal(Signal::INT);
    dev.exits(0).await;
    assert!(site.ports.are_unused(), "a node outlived dev");
}

#[tokio::test]
async fn data_is_kept_between_runs() {
    let site = Site::new().await;
    let (mut dev, _) = site.start().await;
    site.api(1).create("log", 1).await;
    site.api(1).append("log", 0, &["kept"]).await;
    dev.signal(Signal::TERM);
    dev.exits(0).await;

    let (mut dev, _) = site.start().await;
    assert_eq!(site.api(2).read_values("log").await, [["kept"]]);
    dev.signal(Signal::TERM);
    dev.exits(0).await;
}

#[tokio::test]
async fn no_node_outlives_dev_even_if_it_is_killed() {
    let site = Site::new().await;
    let (mut dev, _) = site.start().await;
    assert!(!site.ports.are_unused());
    dev.kill();
    eventually("the nodes have stopped", async || {
        require(site.ports.are_unused(), |&unused| unused)
    })
    .await;
}

#[tokio::test]
async fn a_port_in_use_is_named_with_the_way_out() {
    let site = Site::new().await;
    let taken = site.ports.address(2, Listener::Grpc);
    let _occupant = TcpListener::bind(taken).unwrap();
    site.dev()
        .exits(1)
        .await
        .complains_of(&[&taken.to_string(), "--port-offset"]);
}
