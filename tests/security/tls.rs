//! Certificates: making them, mistakes with them, and replacing them while clients write.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_client::{NewTopic, Record, StartAt, Tls};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use super::{Locked, PASSWORD, basic};
use crate::harness::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A CA that is not from `tls create`.
struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
}

impl Authority {
    fn new(name: &str, end: SystemTime) -> Self {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = end.into();
        Self {
            pem: params.self_signed(&key).unwrap().pem(),
            issuer: Issuer::new(params, key),
        }
    }

    /// Replaces a node's certificate and key.
    fn issue(&self, locked: &Locked, id: u32, host: &str, [start, end]: [SystemTime; 2]) {
        let mut params = CertificateParams::new([host.to_owned()]).unwrap();
        (params.not_before, params.not_after) = (start.into(), end.into());
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        fs::write(
            locked.path(&format!("node-{id}-key.pem")),
            key.serialize_pem(),
        )
        .unwrap();
        fs::write(locked.path(&format!("node-{id}.pem")), certificate.pem()).unwrap();
    }
}

/// Whether a new connection to a node gets a certificate from the CA in this text.
async fn is_trusted(locked: &Locked, node: u32, ca: &str) -> bool {
    let client = locked
        .client_of(node, "admin")
        .with_tls(Tls::ca(ca).unwrap());
    client
        .with_timeout(Duration::from_millis(500))
        .admin()
        .list_users()
        .await
        .is_ok()
}

#[tokio::test]
async fn the_certificates_and_their_ca_are_replaced_under_load_without_an_error() {
    let mut locked = Locked::unstarted(3, true).await.launched().await;
    locked.issue("next").await;
    let [old_ca, new_ca] =
        ["ca.pem", "next/ca.pem"].map(|name| fs::read_to_string(locked.path(name)).unwrap());
    fs::write(
        locked.path("ca.pem"),
        format!("\u{feff}{old_ca}\n{new_ca}").replace('\n', "\r\n"),
    )
    .unwrap();
    let client = locked.client_of(1, "admin");
    client
        .admin()
        .create_topic(NewTopic::new("log").partitions(1))
        .await
        .unwrap();
    let producer = client.producer("log", Default::default()).await.unwrap();
    let mut reader = client.reader("log", 0, StartAt::Start).await.unwrap();
    let count = Cell::new(0);
    let load = async {
        loop {
            // Larger than what TLS buffers.
            let value = count.get().to_string().repeat(100_000);
            producer
                .send(Record::new(value.clone()))
                .await
                .unwrap()
                .await
                .unwrap();
            assert!(reader.next().await.unwrap().value.unwrap() == value);
            count.update(|it| it + 1);
        }
    };
    let replacing = async {
        for id in 1..=3 {
            locked
                .cluster
                .node(id)
                .logs("the TLS files have changed")
                .await;
            let copy = |name: String| {
                fs::copy(locked.path(&format!("next/{name}")), locked.path(&name)).unwrap()
            };
            copy(format!("node-{id}-key.pem"));
        }
        for id in 1..=3 {
            locked
                .cluster
                .node(id)
                .logs("the earlier TLS files stay in use")
                .await;
            eventually("the old certificate is served", async || {
                require(is_trusted(&locked, id, &old_ca).await, |&it| it)
            })
            .await;
            fs::copy(
                locked.path(&format!("next/node-{id}.pem")),
                locked.path(&format!("node-{id}.pem")),
            )
            .unwrap();
        }
        for id in 1..=3 {
            eventually("the new certificate is served", async || {
                require(is_trusted(&locked, id, &new_ca).await, |&it| it)
            })
            .await;
        }
        assert!(!is_trusted(&locked, 1, &old_ca).await);
        let before = count.get();
        eventually("records go on", async || {
            require(count.get(), |&it| it > before + 2)
        })
        .await;
    };
    tokio::select! {
        () = load => {}
        () = replacing => {}
    }

    // The others must call it with their new certificates.
    fs::write(locked.path("ca.pem"), new_ca).unwrap();
    locked.cluster.stop(3).await;
    locked.launch(3);
    locked.healthy().await;
}

#[tokio::test]
async fn a_mistake_with_certificates_is_named_with_its_fix() {
    let mut locked = Locked::unstarted(1, true).await;
    locked.issue("other").await;
    for (setting, file, words) in [
        ("cert", "missing.pem", "cannot read"),
        ("cert", "node-1-key.pem", "no whole certificate"),
        ("key", "node-1.pem", "no private key"),
        ("key", "node-2-key.pem", "give a pair"),
        ("ca", "other/ca.pem", "would refuse"),
    ] {
        let serve = locked.with_certificate(locked.cluster.serve(1, &[]), ".", 1);
        let serve = serve.arg(format!(
            "--set=tls.{setting}.file={}",
            locked.path(file).display()
        ));
        serve.exits(2).await.complains_of(&[file, words]);
    }
    assert_eq!(
        fs::metadata(locked.path("ca-key.pem"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    fs::copy(locked.path("ca.pem"), locked.path("other/ca.pem")).unwrap();
    millrace("tls create 1=a --dir")
        .arg(locked.path("other"))
        .exits(1)
        .await
        .complains_of(&["another --dir"]);
    millrace("tls create 1=a:7400")
        .exits(2)
        .await
        .complains_of(&["without a port"]);

    // A second run keeps the CA, and a node serves what it made.
    let ca = fs::read(locked.path("ca.pem")).unwrap();
    locked.issue(".").await;
    assert_eq!(fs::read(locked.path("ca.pem")).unwrap(), ca);
    locked.cluster.set(&["tls.listeners=grpc,peer"]);
    locked = locked.launched().await;
    assert_eq!(
        locked.cluster.http(1, "GET /healthz", &[]).await.status,
        200
    );
    locked
        .cluster
        .cli("topic list --timeout 500ms")
        .exits(1)
        .await
        .complains_of(&["TLS"]);
    let key = locked.path("ca-key.pem");
    locked
        .cluster
        .cli("topic list --tls-ca")
        .arg(key)
        .exits(2)
        .await
        .complains_of(&["no certificate"]);
}

#[tokio::test]
async fn a_renewed_certificate_that_would_break_the_links_is_refused_and_the_earlier_one_stays() {
    let mut locked = Locked::unstarted(4, true).await;
    // Without a secret, a node also checks its certificate as a caller's, which catches some of these.
    locked.save("cluster.secret.file", "what every node knows");
    let (now, host) = (SystemTime::now(), "127.0.0.1");
    let (ca, valid) = (
        Authority::new("ours", now + 900 * DAY),
        [now - DAY, now + 90 * DAY],
    );
    fs::write(locked.path("ca.pem"), &ca.pem).unwrap();
    (1..=4).for_each(|id| ca.issue(&locked, id, host, valid));
    locked = locked.launched().await;

    ca.issue(&locked, 1, host, [now - 2 * DAY, now - DAY]);
    ca.issue(&locked, 2, "elsewhere.example", valid);
    ca.issue(&locked, 3, host, [now + DAY, now + 90 * DAY]);
    Authority::new("theirs", now + 900 * DAY).issue(&locked, 4, host, valid);
    let causes = [
        "has expired",
        "host, 127.0.0.1",
        "not valid yet",
        "would be refused",
    ];
    for (id, cause) in (1..).zip(causes) {
        let node = locked.cluster.node(id);
        node.logs("TLS files").await;
        node.output()
            .complains_of(&[cause, "the earlier TLS files stay in use"]);
        let admin = locked.client_of(id, "admin").admin();
        admin.list_users().await.unwrap();
    }

    ca.issue(&locked, 1, host, valid);
    locked
        .cluster
        .node(1)
        .logs("new connections use them")
        .await;
}

#[tokio::test]
async fn an_expiry_is_announced_from_thirty_days_before() {
    let mut locked = Locked::unstarted(2, true).await;
    locked.cluster.set(&["tls.listeners=grpc,peer"]);
    let (now, host) = (SystemTime::now(), "127.0.0.1");
    let (node_end, ca_end) = (now + 29 * DAY, now + 20 * DAY);
    let (ca, unused) = (
        Authority::new("ours", ca_end),
        Authority::new("unused", now - DAY),
    );
    fs::write(locked.path("ca.pem"), unused.pem + &ca.pem).unwrap();
    ca.issue(&locked, 1, host, [now - DAY, now + 31 * DAY]);
    ca.issue(&locked, 2, host, [now - DAY, node_end]);
    locked = locked.launched().await;

    let header = format!("authorization: {}", basic("admin", PASSWORD));
    let metrics = locked.cluster.http(2, "GET /metrics", &[&header]).await;
    for (certificate, end) in [("node", node_end), ("ca", ca_end)] {
        let series =
            format!("millrace_tls_expiry_timestamp_seconds{{certificate=\"{certificate}\"}}");
        let seconds = end.duration_since(UNIX_EPOCH).unwrap().as_secs();
        assert_eq!(metrics.metric(&series), Some(seconds as f64));
    }
    let warning = "node 2 has a certificate that expires in 28 days";
    locked.cluster.node(2).logs(warning).await;
    let status = async || {
        let check = locked.cli("admin", "cluster status --check --servers");
        let printed = check.arg(locked.cluster.address(1)).succeeds().await;
        printed.text().to_owned()
    };
    let shown = eventually("node 1 shows node 2's warning", async || {
        require(status().await, |it| it.contains(warning))
    })
    .await;
    assert_mentions(&shown, &["a CA certificate that expires in 19 days"]);
    assert!(!shown.contains("node 1 has a certificate"), "{shown}");

    ca.issue(&locked, 2, host, [now - DAY, now + 90 * DAY]);
    eventually("the renewal ends the warning", async || {
        require(status().await, |it| !it.contains(warning))
    })
    .await;
}
