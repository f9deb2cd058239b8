//! Creates, grows and deletes topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError::{self, InvalidConfig, InvalidPartitions, InvalidRequest};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use millrace_broker::{NewTopic, Override, Resource, Right, Topic, check_name, read_settings};
use uuid::Uuid;

use crate::call::{Call, Named, exactly, text};
use crate::codes::{Refused, fields};
use crate::configs::source;
use crate::frame::Fault;

/// A count that the client leaves to the cluster.
const DEFAULT: i32 = -1;

fn placed_by_hand() -> Refused {
    let message =
        "Millrace places replicas itself; give a number of partitions and of replicas instead";
    Refused::new(ResponseError::InvalidReplicaAssignment, message)
}

impl Call {
    pub async fn create_topics(
        &self,
        request: CreateTopicsRequest,
    ) -> Result<CreateTopicsResponse, Fault> {
        let mut response = CreateTopicsResponse::default();
        for asked in request.topics {
            let created = self.create(&asked, request.validate_only).await;
            let (code, message) = fields(&created);
            let mut result = CreatableTopicResult::default().with_name(asked.name);
            if let Ok(Some(topic)) = created {
                let configs = topic.settings().map(|(name, value)| {
                    let config = CreatableTopicConfigs::default().with_name(text(name));
                    config
                        .with_value(Some(text(value)))
                        .with_config_source(source(&topic, name))
                });
                result = result
                    .with_topic_id(topic.id.0)
                    .with_num_partitions(topic.partitions.len() as i32)
                    .with_replication_factor(topic.replica_count() as i16)
                    .with_configs(Some(configs.collect()));
            }
            response
                .topics
                .push(result.with_error_code(code).with_error_message(message));
        }
        Ok(response)
    }

    pub async fn create_partitions(
        &self,
        request: CreatePartitionsRequest,
    ) -> Result<CreatePartitionsResponse, Fault> {
        let mut response = CreatePartitionsResponse::default();
        for asked in request.topics {
            let (code, message) = fields(&self.grow(&asked, request.validate_only).await);
            let result = CreatePartitionsTopicResult::default().with_name(asked.name);
            response
                .results
                .push(result.with_error_code(code).with_error_message(message));
        }
        Ok(response)
    }

    pub async fn delete_topics(
        &self,
        request: DeleteTopicsRequest,
    ) -> Result<DeleteTopicsResponse, Fault> {
        let by_name = request
            .topic_names
            .into_iter()
            .map(|name| (Some(name), Uuid::nil()));
        let mut response = DeleteTopicsResponse::default();
        for (name, id) in by_name.chain(request.topics.into_iter().map(|it| (it.name, it.topic_id)))
        {
            let deleted = async {
                let topic = self
                    .latest_topic(Named(name.as_ref().map_or("", |it| it.as_str()), id))
                    .await?;
                let deleted = self.access.delete_topic(&exactly(&topic)).await;
                deleted
                    .map(|()| topic)
                    .map_err(|error| Refused::of_admin(error, InvalidRequest))
            };
            let deleted = deleted.await;
            let (code, message) = fields(&deleted);
            let (name, id) =
                deleted.map_or((name, id), |topic| (Some(text(&topic.name)), topic.id.0));
            let result = DeletableTopicResult::default()
                .with_name(name)
                .with_topic_id(id);
            response
                .responses
                .push(result.with_error_code(code).with_error_message(message));
        }
        Ok(response)
    }

    /// A topic that is about to be shown in detail, or changed.
    pub async fn latest_topic(&self, named: Named<'_>) -> Result<Arc<Topic>, Refused> {
        let found = self.access.find_latest_topic(named.for_broker()).await;
        Ok(found
            .map_err(|error| Refused::of_admin(error, InvalidRequest))?
            .ok_or(named.unknown())?)
    }

    /// Returns no topic if it only checks.
    async fn create(
        &self,
        asked: &CreatableTopic,
        checks_only: bool,
    ) -> Result<Option<Arc<Topic>>, Refused> {
        let (access, name) = (&self.access, asked.name.to_string());
        self.require(Right::Create, Resource::Topic, &name)?;
        check_name(&name)
            .map_err(|error| Refused::of_admin(error, ResponseError::InvalidTopicException))?;
        let exists = || {
            Refused::new(
                ResponseError::TopicAlreadyExists,
                format!("Topic '{name}' already exists."),
            )
        };
        match self.latest_topic(Named::name(&name)).await {
            Ok(_) => return Err(exists()),
            // One who may create any topic need not be allowed to see it.
            Err(Refused(
                ResponseError::UnknownTopicOrPartition | ResponseError::TopicAuthorizationFailed,
                _,
            )) => {}
            Err(other) => return Err(other),
        }
        if !asked.assignments.is_empty() {
            return Err(placed_by_hand());
        }
        let given = asked.configs.iter().map(|it| {
            (
                it.name.to_string(),
                it.value.as_deref().unwrap_or_default().into(),
            )
        });
        let config = read_settings(&BTreeMap::from_iter(given))
            .map_err(|error| Refused::of_admin(error, InvalidConfig))?;
        let count = |count: i32| (count != DEFAULT).then_some(count.max(0) as u32);
        let (replicas, partitions) = (
            count(asked.replication_factor.into()),
            count(asked.num_partitions),
        );
        let partitions = partitions.unwrap_or(self.settings().default_partitions);
        let placeable = access.check_replicas(replicas).await;
        placeable
            .map_err(|error| Refused::of_admin(error, ResponseError::InvalidReplicationFactor))?;
        let refuse = |error| Refused::of_admin(error, InvalidPartitions);
        if checks_only {
            return access
                .check_growth(0, partitions)
                .await
                .map(|()| None)
                .map_err(refuse);
        }
        let new = NewTopic {
            name: name.clone(),
            partitions: Some(partitions),
            replicas,
            config,
            if_not_exists: true,
        };
        let (topic, is_new) = access.create_topic(new).await.map_err(refuse)?;
        is_new.then_some(Some(topic)).ok_or_else(exists)
    }

    async fn grow(&self, asked: &CreatePartitionsTopic, checks_only: bool) -> Result<(), Refused> {
        self.require(Right::Alter, Resource::Topic, &asked.name)?;
        let (access, topic) = (
            &self.access,
            self.latest_topic(Named::name(&asked.name)).await?,
        );
        let (present, count) = (topic.partition_count(), asked.count.max(0) as u32);
        if count <= present {
            let message = format!(
                "topic {:?} has {present} partitions already; ask for more",
                topic.name
            );
            return Err(Refused::new(InvalidPartitions, message));
        }
        if asked.assignments.as_ref().is_some_and(|it| !it.is_empty()) {
            return Err(placed_by_hand());
        }
        let strands_keys = access.has_compacted_records(&topic).await;
        if strands_keys.map_err(|error| Refused::of_admin(error, InvalidPartitions))? {
            let message = format!(
                "topic {:?} is compacted and has records, which those in their keys' new partitions would neither replace nor delete; copy it to a new topic, or use `millrace topic resize --force`",
                topic.name
            );
            return Err(Refused::new(ResponseError::PolicyViolation, message));
        }
        let grown = match checks_only {
            true => access.check_growth(topic.partitions.len(), count).await,
            false => access
                .resize_topic(&topic.name, count, Override::AsInKafka)
                .await
                .map(drop),
        };
        grown.map_err(|error| Refused::of_admin(error, InvalidPartitions))
    }
}
