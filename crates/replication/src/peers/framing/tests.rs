use super::*;
use crate::wire::{Answer, Append, Entry, Hello, Proposal};

fn incoming<R>(socket: R, framing: Framing) -> Incoming<R> {
    Incoming {
        socket,
        buffer: BytesMut::new(),
        framing,
    }
}

async fn framed(message: impl Parcel) -> Vec<u8> {
    let mut frame = Vec::new();
    let only = stream::iter([message]);
    send(&mut frame, Framing::V2, only).await.unwrap();
    frame
}

/// Every way in which one byte can change.
fn changes(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let all = (0..bytes.len()).flat_map(|at| (1..=255).map(move |mask| (at, mask)));
    all.map(|(at, mask): (usize, u8)| {
        let mut changed = bytes.to_vec();
        changed[at] ^= mask;
        changed
    })
}

fn any_request(random: &mut fastrand::Rng) -> Request {
    let (kind, entries) = (random.u8(..3), random.usize(..4));
    let mut payload = || {
        let most = random
            .choice([1, 2 * COPIED_BYTES, 2 * READ_BYTES])
            .unwrap();
        let mut bytes = vec![0; random.usize(..most)];
        random.fill(&mut bytes);
        Bytes::from(bytes)
    };
    let body = match kind {
        0 => request::Body::Inquire(true),
        1 => request::Body::Proposal(Proposal {
            command: payload(),
            payload: payload(),
        }),
        _ => request::Body::Append(Append {
            entries: Vec::from_iter((0..entries).map(|_| Entry {
                payload: payload(),
                ..Entry::default()
            })),
            ..Append::default()
        }),
    };
    Request {
        id: random.u64(..),
        replica: 7,
        body: Some(body),
    }
}

#[tokio::test]
async fn messages_arrive_as_sent_however_the_socket_cuts_them() {
    for (seed, capacity) in (0..).zip([7, 1000, READ_BYTES - 1, 4 * WRITE_BYTES]) {
        let mut random = fastrand::Rng::with_seed(seed);
        let sent = Vec::from_iter((0..100).map(|_| any_request(&mut random)));
        let (near, far) = tokio::io::duplex(capacity);
        let framing = [Framing::V1, Framing::V2][seed as usize % 2];
        let received = incoming(far, framing).all::<Request>(usize::MAX);
        let received = received
            .filter_map(|it| std::future::ready(it.ok()))
            .collect::<Vec<_>>();
        let (ended, received) =
            tokio::join!(send(near, framing, stream::iter(sent.clone())), received);
        assert!(ended.is_ok() && received == sent, "seed {seed}");
    }
}

#[tokio::test]
async fn every_changed_byte_of_a_frame_is_noticed_without_waiting_for_more() {
    let request = Request {
        body: Some(request::Body::Proposal(Proposal {
            command: "head".into(),
            payload: Batch::marker(7, 1, true).into_bytes(),
        })),
        ..Request::default()
    };
    let frame = framed(request.clone()).await;
    let read = async |bytes: &[u8], most| {
        let mut request: Request = incoming(bytes, Framing::V2).next(most).await?;
        match request.has_damaged_batch() {
            true => Err(damaged()),
            false => Ok(request),
        }
    };
    let length = frame.len() - Framing::V2.header_bytes();
    assert_eq!(read(&frame, length).await.unwrap(), request);
    assert!(read(&frame, length - 1).await.is_err());
    for at in 0..frame.len() {
        assert!(read(&frame[..at], length).await.is_err());
    }
    for changed in changes(&frame) {
        let error = read(&changed, usize::MAX).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    let body = Some(reply::Body::Answer(Answer {
        index: 3,
        body: vec![7; 2 * BATCH_PREFIX_BYTES].into(),
    }));
    for changed in changes(&framed(Reply { id: 1, body }).await) {
        let read = incoming(&changed[..], Framing::V2)
            .next::<Reply>(usize::MAX)
            .await;
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

#[tokio::test]
async fn a_hello_settles_the_framing_and_no_changed_byte_passes_for_an_old_peer() {
    let hello = |max| Request {
        body: Some(request::Body::Hello(Hello {
            versions: Some(Versions { min: 1, max }),
            to_node: 2,
            ..Hello::default()
        })),
        ..Request::default()
    };
    let open = async |bytes: &[u8]| {
        let (greeting, incoming) = Incoming::open::<Request>(bytes).await.ok()?;
        Some((greeting, incoming.framing()))
    };
    let old = hello(1).encode_length_delimited_to_vec();
    let old = [&(old.len() as u32).to_be_bytes()[..], &old].concat();
    assert_eq!(open(&old).await, Some((hello(1), Framing::V1)));
    let mut new = Vec::new();
    greet(&mut new, hello(2)).await.unwrap();
    assert_eq!(open(&new).await, Some((hello(2), Framing::V2)));
    for changed in changes(&new) {
        assert_eq!(open(&changed).await, None, "{changed:?}");
    }
}

#[tokio::test]
async fn a_quiet_end_sends_an_empty_frame_and_the_other_passes_over_it() {
    let (near, mut far) = tokio::io::duplex(100);
    let mut frames = vec![1; Framing::V2.header_bytes()];
    tokio::select! {
        ended = send(near, Framing::V2, stream::pending::<Request>()) => panic!("{ended:?}"),
        read = far.read_exact(&mut frames) => drop(read.unwrap()),
    }
    let request = any_request(&mut fastrand::Rng::with_seed(0));
    frames.extend(framed(request.clone()).await);
    let read = incoming(&frames[..], Framing::V2)
        .next::<Request>(usize::MAX)
        .await;
    assert!(read.unwrap() == request);
}
