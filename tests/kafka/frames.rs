//! Frames that are cut short, too large, or lying.

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use super::*;
use crate::harness::*;

/// The key, the version and the header of every request that the node offers.
async fn offered(wire: &mut Wire) -> Vec<(ApiKey, i16, Vec<u8>)> {
    let offered = wire.ask(&ApiVersionsRequest::default(), 2).await.api_keys;
    let headers = offered.into_iter().flat_map(|api| {
        let key = ApiKey::try_from(api.api_key).unwrap();
        let first = if key == ApiKey::Produce {
            3
        } else {
            api.min_version
        };
        (first..=api.max_version).map(move |it| {
            (
                key,
                it,
                header(api.api_key, it, key.request_header_version(it)),
            )
        })
    });
    headers.collect()
}

#[tokio::test]
async fn a_bad_frame_costs_only_its_connection() {
    let cluster = Cluster::start(1).await;
    let mut bystander = Wire::to(&cluster, 1).await;
    let mut frames = vec![
        vec![],
        vec![0],
        vec![0, 3, 0],
        header(999, 0, 1),
        header(3, 99, 2),
        header(0, 2, 1),
    ];
    for (key, _, header) in offered(&mut bystander).await {
        // These two have versions with no body.
        if !matches!(key, ApiKey::ApiVersions | ApiKey::ListGroups) {
            frames.push(header);
        }
    }
    frames.push([&header(3, 1, 1)[..], b"\x7f\xff\xff\xff"].concat());
    frames.push([&header(3, 12, 2)[..], b"\xff\xff\xff\xff\x0f"].concat());
    for frame in frames {
        let mut wire = Wire::to(&cluster, 1).await;
        wire.write(&frame).await;
        assert_eq!(wire.read().await, None, "{frame:?}");
    }
    for start in [
        &b"\xff\xff\xff\xff"[..],
        b"\x7f\xff\xff\xff",
        b"GET / HTTP/1.1\r\n",
    ] {
        let mut wire = Wire::to(&cluster, 1).await;
        wire.socket.write_all(start).await.unwrap();
        assert_eq!(wire.read().await, None, "{start:?}");
    }
    assert_eq!(
        bystander
            .ask(&ApiVersionsRequest::default(), 0)
            .await
            .error_code,
        0
    );
}

#[tokio::test]
async fn every_version_of_every_request_is_answered_or_refused_whatever_is_in_it() {
    let mut cluster = Cluster::start_with(1, &["log.level=debug"]).await;
    cluster.api(1).create("A", 1).await;
    let (mut wire, mut rng) = (Wire::to(&cluster, 1).await, fastrand::Rng::with_seed(1));
    for (key, version, header) in offered(&mut wire).await {
        let mut answered = 0;
        for round in 0..12 {
            // Mostly short lengths, so that much of it can be decoded.
            let byte = |_| [0, 0, 0, 0, 0, 0, 0, 1, 1, 2, b'A'][rng.usize(..11)];
            let mut body: Vec<u8> = (0..400).map(byte).collect();
            if round < 2 {
                let is_flexible = key.request_header_version(version) >= 2;
                body.fill((is_flexible && round == 0).into());
                body[300..].fill(0);
            }
            wire.write(&[&header[..], &body].concat()).await;
            wire.socket.shutdown().await.unwrap_or_default();
            answered += usize::from(wire.read().await.is_some());
            wire = Wire::to(&cluster, 1).await;
        }
        let is_flexible = key.request_header_version(version) >= 2;
        assert!(
            answered > 0 || is_flexible || key == ApiKey::Produce,
            "{key:?} {version}"
        );
    }
    assert!(
        !cluster
            .node(1)
            .output()
            .stderr
            .contains("cannot be written")
    );
}

#[tokio::test]
async fn a_feature_whose_lowest_level_is_0_is_kept_from_clients_that_fail_on_it() {
    let cluster = Cluster::start(1).await;
    let mut wire = Wire::to(&cluster, 1).await;
    let request = ApiVersionsRequest::default()
        .with_client_software_name("test".into())
        .with_client_software_version("1".into());
    let (old, new) = (wire.ask(&request, 3).await, wire.ask(&request, 4).await);
    assert_eq!(
        (old.supported_features.len(), new.supported_features.len()),
        (0, 2)
    );
    let finalized = old.finalized_features.iter().map(|it| it.name.as_str());
    assert_eq!(
        Vec::from_iter(finalized),
        ["group.version", "transaction.version"]
    );
}

#[tokio::test]
async fn an_idle_connection_and_one_that_never_ends_its_request_are_closed() {
    let cluster = Cluster::start_with(1, &["connections.max.idle.ms=200"]).await;
    let (mut idle, mut slow) = (Wire::to(&cluster, 1).await, Wire::to(&cluster, 1).await);
    slow.socket.write_all(b"\x01\0\0\0\0\x03").await.unwrap();
    assert_eq!((idle.read().await, slow.read().await), (None, None));
}
