//! Readers, each of one partition from its start.

use kafka_protocol::ResponseError;
use millrace_client::{ErrorCode, StartAt};
use millrace_proto::v1::{self, list_offsets_request, partition_offset};

use super::*;
use crate::harness::fetch_request;
use crate::storm::history::Id;

/// A reader's place.
struct Place {
    stage: Arc<Stage>,
    client: Client,
    partition: Partition,
    offset: u64,
}

impl Place {
    fn new(stage: &Arc<Stage>, kind: &'static str, partition: Partition) -> Self {
        let client = stage.client(kind, None);
        // So that one which never reads is missed.
        stage.note(client, partition, Instant::now(), Told::Assigned(0));
        Self {
            stage: stage.clone(),
            client,
            partition,
            offset: 0,
        }
    }

    fn read(&mut self, began: Instant, records: impl IntoIterator<Item = (u64, Id)>) {
        for (offset, id) in records {
            self.stage
                .note(self.client, self.partition, began, Told::Read(offset, id));
            self.offset = offset + 1;
        }
    }

    /// Goes to the start, after being told that it is out of range.
    async fn start_over(&mut self, began: Instant) {
        self.offset = loop {
            match list_offset(self.stage.any_node(), self.partition, v1::Position::Start).await {
                Some(start) => break start,
                None => pause().await,
            }
        };
        self.stage.note(
            self.client,
            self.partition,
            began,
            Told::Removed(self.offset),
        );
    }
}

async fn list_offset(
    api: &Api,
    (topic, partition): Partition,
    position: v1::Position,
) -> Option<u64> {
    let request = v1::ListOffsetsRequest {
        topic: topic.into(),
        partitions: vec![partition],
        target: Some(list_offsets_request::Target::Position(position.into())),
        ..Default::default()
    };
    match call(api.records().list_offsets(request))
        .await?
        .ok()?
        .offsets
        .pop()?
        .result?
    {
        partition_offset::Result::Offset(offset) => Some(offset),
        partition_offset::Result::Error(_) => None,
    }
}

/// Some records from `offset` on or the node's error, or `None` if neither came.
pub async fn fetch(
    api: &Api,
    partition: Partition,
    offset: u64,
) -> Option<Result<Vec<(u64, Id)>, v1::Error>> {
    let response = call(
        api.records()
            .fetch(fetch_request(partition.0, partition.1, offset)),
    )
    .await?;
    Some(response.map(|it| {
        it.records
            .iter()
            .map(|it| (it.offset(), Id::of(it.value(), partition)))
            .collect()
    }))
}

pub async fn library(stage: Arc<Stage>, partition: Partition) {
    let mut place = Place::new(&stage, "library reader", partition);
    loop {
        pause().await;
        let Ok(mut reader) = stage
            .library
            .reader(partition.0, partition.1, StartAt::Offset(place.offset))
            .await
        else {
            continue;
        };
        loop {
            let began = Instant::now();
            match reader.next().await {
                Ok(it) => place.read(
                    began,
                    [(it.offset, Id::of(&it.value.unwrap_or_default(), partition))],
                ),
                Err(error) if error.code() == ErrorCode::OffsetOutOfRange => {
                    break place.start_over(began).await;
                }
                Err(_) => pause().await,
            }
        }
    }
}

pub async fn kafka(stage: Arc<Stage>, partition: Partition) {
    let (mut place, mut connection) = (
        Place::new(&stage, "Kafka reader", partition),
        stage.connection(),
    );
    loop {
        let began = Instant::now();
        match connection.fetch(partition, place.offset).await {
            Some(Ok(records)) => place.read(began, records),
            Some(Err(code)) if code == ResponseError::OffsetOutOfRange.code() => {
                place.start_over(began).await
            }
            _ => {}
        }
        pause().await;
    }
}

/// Asks another node each time. Now and then it begins again, so that old records are read from the disks too.
pub async fn thin(stage: Arc<Stage>, partition: Partition) {
    let mut place = Place::new(&stage, "thin reader", partition);
    loop {
        stage.wait_out_lull(partition).await;
        let began = Instant::now();
        match fetch(stage.any_node(), partition, place.offset).await {
            Some(Ok(records)) => place.read(began, records),
            Some(Err(error)) if error.code() == v1::ErrorCode::OffsetOutOfRange => {
                place.start_over(began).await
            }
            _ => {}
        }
        if fastrand::u32(..400) == 0 && !stage.calm.is_cancelled() {
            place.offset = 0;
            stage.note(place.client, partition, began, Told::Assigned(0));
        }
        pause().await;
    }
}

/// Asks any node where the partition ends, which a leader that is cut off must not say.
pub async fn watch_end(stage: Arc<Stage>, partition: Partition) {
    let client = stage.client("watcher", None);
    loop {
        stage.wait_out_lull(partition).await;
        let began = Instant::now();
        if let Some(end) = list_offset(stage.any_node(), partition, v1::Position::End).await {
            stage.note(client, partition, began, Told::End(end));
        }
        tokio::time::sleep(4 * PAUSE).await;
    }
}
