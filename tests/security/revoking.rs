//! A right that is taken away ends the streams that rely on it, on whichever node.

use kafka_protocol::messages::MetadataRequest;
use millrace_client::{Admin, Error, ErrorCode, Grant, NewTopic, Record, Right, StartAt};
use millrace_proto::v1;
use millrace_proto::v1::group_service_client::GroupServiceClient;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use prost::Message;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

use super::grpc_rules::open;
use super::sasl::connect;
use super::{Locked, PASSWORD, grants, group, topic};
use crate::harness::*;

/// A stream of ann's that has been answered once, and is then idle.
async fn idle(
    locked: &Locked,
    node: u32,
    method: &str,
    first: impl Message + 'static,
) -> Streaming<()> {
    let method = format!("millrace.v1.{method}");
    let mut stream = open(&locked.cluster, node, Some("ann"), &method, (first, true))
        .await
        .unwrap();
    within_deadline("the stream answers", stream.message())
        .await
        .unwrap()
        .unwrap();
    stream
}

async fn ending(mut stream: Streaming<()>) -> Code {
    within_deadline("the stream ends", async {
        loop {
            match stream.message().await {
                Ok(message) => message.expect("it ends with an error"),
                Err(status) => return status.code(),
            }
        }
    })
    .await
}

#[tokio::test]
async fn revoking_a_right_ends_the_streams_that_rely_on_it_and_no_others() {
    streams_end_when(
        async |admin, grants| admin.revoke(grants).await,
        "acl grant",
    )
    .await;
}

#[tokio::test]
async fn denying_a_right_ends_the_streams_that_rely_on_it_and_no_others() {
    let deny = async |admin: &Admin, grants: Vec<Grant>| {
        let denials = grants
            .into_iter()
            .map(|it| it.denied().for_host("127.0.0.1"));
        admin.grant(denials).await
    };
    streams_end_when(deny, "acl revoke --deny").await;
}

/// `remedy` is what a later refusal advises.
async fn streams_end_when(
    take_away: impl AsyncFn(&Admin, Vec<Grant>) -> Result<(), Error>,
    remedy: &str,
) {
    let locked = Locked::start(3).await;
    let rights = [
        (Right::Write, topic("log")),
        (Right::Read, group("g")),
        (Right::Read, topic("log")),
    ];
    let admin = locked.admin();
    admin
        .create_topic(NewTopic::new("log").partitions(1))
        .await
        .unwrap();
    let mut reader = locked
        .add_user("ann", &rights)
        .await
        .reader("log", 0, StartAt::Start)
        .await
        .unwrap();
    let write = v1::ProduceStreamRequest {
        request: Some(to_partition("log", 0, text_records(&["a"]))),
    };
    let (mut writing, mut fetching, mut members) = (Vec::new(), Vec::new(), Vec::new());
    // Two of the three pass the writes on to the leader.
    for node in 1..=3 {
        writing.push(idle(&locked, node, "RecordService/ProduceStream", write.clone()).await);
        let start = v1::FetchStreamRequest {
            start: Some(fetch_request("log", 0, 0)),
            credit_bytes: 1,
        };
        fetching.push(idle(&locked, node, "RecordService/FetchStream", start).await);
        let join = v1::Join {
            group: "g".into(),
            topics: vec!["log".into()],
            ..Default::default()
        };
        let join = v1::ConsumeRequest {
            request: Some(v1::consume_request::Request::Join(join)),
        };
        members.push(idle(&locked, node, "GroupService/Consume", join).await);
    }
    for (right, streams) in rights.iter().zip([writing, members, fetching]) {
        assert_eq!(reader.next().await.unwrap().value.unwrap(), "a");
        take_away(&admin, grants("ann", std::slice::from_ref(right)))
            .await
            .unwrap();
        for stream in streams {
            assert_eq!(ending(stream).await, Code::PermissionDenied, "{right:?}");
        }
    }
    let producer = locked
        .client_of(1, "admin")
        .producer("log", Default::default())
        .await
        .unwrap();
    producer
        .send(Record::new("secret"))
        .await
        .unwrap()
        .await
        .unwrap();
    assert_eq!(reader.next().await.unwrap_err().code(), ErrorCode::Denied);
    for node in 1..=3 {
        let request = (to_partition("log", 0, text_records(&["late"])), false);
        let refused = open::<_, ()>(
            &locked.cluster,
            node,
            Some("ann"),
            "millrace.v1.RecordService/Produce",
            request,
        )
        .await;
        assert_mentions(
            refused.unwrap_err().message(),
            &["user \"ann\"", "write topic \"log\"", remedy],
        );
    }
    assert_eq!(
        admin
            .find_offset("log", 0, StartAt::End)
            .await
            .unwrap()
            .offset,
        4
    );
}

#[tokio::test]
async fn deleting_a_user_or_changing_its_password_ends_its_streams_connections_and_tickets() {
    let locked = Locked::start(1).await;
    let (admin, cluster) = (locked.admin(), &locked.cluster);
    admin
        .create_topic(NewTopic::new("log").partitions(1))
        .await
        .unwrap();
    let ann = locked
        .add_user("ann", &[(Right::Administer, topic("log"))])
        .await
        .admin();
    for is_deleted in [false, true] {
        let write = v1::ProduceStreamRequest {
            request: Some(to_partition("log", 0, text_records(&["a"]))),
        };
        let (stream, mut wire) = (
            idle(&locked, 1, "RecordService/ProduceStream", write).await,
            connect(cluster, Some("ann")).await,
        );
        let login = cluster
            .http(
                1,
                "GET /api/login",
                &[&format!("authorization: {}", super::basic("ann", PASSWORD))],
            )
            .await
            .json();
        let ticket = format!(
            "authorization: Bearer {}",
            login["ticket"].as_str().unwrap()
        );
        assert_eq!(
            cluster.http(1, "GET /api/topics", &[&ticket]).await.json()[0]["name"],
            "log"
        );
        assert_eq!(
            cluster
                .http(1, "GET /api/topics", &[&ticket.replace(":ann", ":admin")])
                .await
                .status,
            401
        );
        wire.ask(&MetadataRequest::default(), 12).await;
        ann.list_topics().await.unwrap();

        match is_deleted {
            true => admin.delete_user("ann").await.unwrap(),
            false => admin.create_user("ann", PASSWORD, true).await.unwrap(),
        }
        assert_eq!(
            (ending(stream).await, wire.read().await),
            (Code::Unauthenticated, None)
        );
        assert_eq!(
            cluster.http(1, "GET /api/topics", &[&ticket]).await.status,
            401
        );
    }
    admin
        .create_user("ann", "another password", false)
        .await
        .unwrap();
    assert_eq!(
        ann.list_topics().await.unwrap_err().code(),
        ErrorCode::Unauthenticated
    );
    assert_eq!(admin.list_grants(None).await.unwrap(), []);
}

#[tokio::test]
async fn publishing_and_transacting_need_the_right_to_write_the_topic_and_no_transactional_id() {
    use v1::consume_request::Request;
    use v1::consume_response::Event;

    let locked = Locked::start(1).await;
    let admin = locked.admin();
    admin
        .create_topic(NewTopic::new("log").partitions(1))
        .await
        .unwrap();
    let write = (Right::Write, topic("log"));
    let rights = [
        write.clone(),
        (Right::Read, group(GROUP)),
        (Right::Read, topic("log")),
    ];
    locked.add_user("ann", &rights).await;
    let as_ann = |mut request: tonic::Request<()>| {
        let login = super::basic("ann", PASSWORD).parse().unwrap();
        request.metadata_mut().insert("authorization", login);
        Ok(request)
    };
    let channel = locked.cluster.api(1).channel;
    let mut records = RecordServiceClient::with_interceptor(channel.clone(), as_ann);
    let created = records.create_producer(v1::CreateProducerRequest {}).await;
    let first = publication(
        "log",
        created.unwrap().get_ref().producer_id,
        0,
        &text_records(&["a"]),
    );
    let publishing = idle(&locked, 1, "RecordService/Publish", first).await;

    let (requests, queued) = tokio::sync::mpsc::unbounded_channel();
    let send = |request| {
        requests
            .send(v1::ConsumeRequest {
                request: Some(request),
            })
            .unwrap()
    };
    send(Request::Join(join_request()));
    let mut groups = GroupServiceClient::with_interceptor(channel, as_ann);
    let call = groups.consume(UnboundedReceiverStream::new(queued)).await;
    let mut events = call.unwrap().into_inner();
    let mut inputs = 0;
    let refusal = loop {
        let event = match within_deadline("an event comes", events.message()).await {
            Ok(response) => response.unwrap().event,
            Err(refusal) => break refusal,
        };
        let Some(Event::Records(input)) = event else {
            continue;
        };
        // The second input is the first one's output.
        inputs += 1;
        if inputs == 2 {
            admin
                .revoke(grants("ann", std::slice::from_ref(&write)))
                .await
                .unwrap();
        }
        let output = v1::Output {
            topic: "log".into(),
            records: input.records,
        };
        send(Request::Transact(v1::Transact {
            outputs: vec![output],
            offsets: Vec::from_iter(input.next),
        }));
        send(Request::Credit(1));
    };
    assert_eq!((inputs, refusal.code()), (2, Code::PermissionDenied));
    assert_eq!(ending(publishing).await, Code::PermissionDenied);
}
