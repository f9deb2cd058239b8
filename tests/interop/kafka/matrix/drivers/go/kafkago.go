package main

import (
	"log"
	"time"

	"github.com/segmentio/kafka-go"
)

// kafka-go has no transactional producer, so it has no relay.
var kafkaGo = map[string]handler{
	"version": versionOf("github.com/segmentio/kafka-go"),
	"produce": kafkaGoProduce,
	"consume": kafkaGoConsume,
	"read":    kafkaGoRead,
	"create_topic": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.CreateTopics(c.ctx, &kafka.CreateTopicsRequest{Topics: []kafka.TopicConfig{{
			Topic: c.Topic, NumPartitions: int(c.Partitions), ReplicationFactor: replicas,
			ConfigEntries: []kafka.ConfigEntry{{ConfigName: c.Name, ConfigValue: c.Value}},
		}}})
		if err != nil {
			return nil, err
		}
		return nil, answer.Errors[c.Topic]
	}),
	"list_topics": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.Metadata(c.ctx, &kafka.MetadataRequest{})
		if err != nil {
			return nil, err
		}
		names := []string{}
		for _, topic := range answer.Topics {
			names = append(names, topic.Name)
		}
		return names, nil
	}),
	"count_partitions": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.Metadata(c.ctx, &kafka.MetadataRequest{Topics: []string{c.Topic}})
		if err != nil {
			return nil, err
		}
		return len(answer.Topics[0].Partitions), answer.Topics[0].Error
	}),
	"add_partitions": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		topics := []kafka.TopicPartitionsConfig{{Name: c.Topic, Count: c.Partitions}}
		answer, err := admin.CreatePartitions(c.ctx, &kafka.CreatePartitionsRequest{Topics: topics})
		if err != nil {
			return nil, err
		}
		return nil, answer.Errors[c.Topic]
	}),
	"get_setting": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.DescribeConfigs(c.ctx, &kafka.DescribeConfigsRequest{
			Resources: []kafka.DescribeConfigRequestResource{
				{ResourceType: kafka.ResourceTypeTopic, ResourceName: c.Topic, ConfigNames: []string{c.Name}},
			},
		})
		if err != nil {
			return nil, err
		}
		for _, setting := range answer.Resources[0].ConfigEntries {
			return setting.ConfigValue, nil
		}
		return nil, answer.Resources[0].Error
	}),
	"set_setting": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.IncrementalAlterConfigs(c.ctx, &kafka.IncrementalAlterConfigsRequest{
			Resources: []kafka.IncrementalAlterConfigsRequestResource{{
				ResourceType: kafka.ResourceTypeTopic, ResourceName: c.Topic,
				Configs: []kafka.IncrementalAlterConfigsRequestConfig{{Name: c.Name, Value: c.Value}},
			}},
		})
		if err != nil {
			return nil, err
		}
		return nil, answer.Resources[0].Error
	}),
	"delete_topic": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.DeleteTopics(c.ctx, &kafka.DeleteTopicsRequest{Topics: []string{c.Topic}})
		if err != nil {
			return nil, err
		}
		return nil, answer.Errors[c.Topic]
	}),
	"list_groups": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.ListGroups(c.ctx, &kafka.ListGroupsRequest{})
		if err != nil {
			return nil, err
		}
		names := []string{}
		for _, group := range answer.Groups {
			names = append(names, group.GroupID)
		}
		return names, answer.Error
	}),
	"describe_group": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.DescribeGroups(c.ctx, &kafka.DescribeGroupsRequest{GroupIDs: []string{c.Group}})
		if err != nil {
			return nil, err
		}
		group := answer.Groups[0]
		return fields{"state": group.GroupState, "members": len(group.Members)}, group.Error
	}),
	"group_offset": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		request := kafka.OffsetFetchRequest{GroupID: c.Group, Topics: map[string][]int{c.Topic: {0}}}
		answer, err := admin.OffsetFetch(c.ctx, &request)
		if err != nil {
			return nil, err
		}
		for _, partition := range answer.Topics[c.Topic] {
			return partition.CommittedOffset, partition.Error
		}
		return nil, answer.Error
	}),
	"rewind_group": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		start := map[string][]kafka.OffsetCommit{c.Topic: {{Partition: 0, Offset: 0}}}
		request := kafka.OffsetCommitRequest{GroupID: c.Group, GenerationID: -1, Topics: start}
		answer, err := admin.OffsetCommit(c.ctx, &request)
		if err != nil {
			return nil, err
		}
		return nil, answer.Topics[c.Topic][0].Error
	}),
	"delete_group": kafkaGoAdmin(func(c *call, admin *kafka.Client) (any, error) {
		answer, err := admin.DeleteGroups(c.ctx, &kafka.DeleteGroupsRequest{GroupIDs: []string{c.Group}})
		if err != nil {
			return nil, err
		}
		return nil, answer.Errors[c.Group]
	}),
}

// The shared default transport would answer from metadata that an earlier command left in it.
func kafkaGoAdmin(ask func(*call, *kafka.Client) (any, error)) handler {
	return func(c *call) (any, error) {
		transport := &kafka.Transport{}
		defer transport.CloseIdleConnections()
		return ask(c, &kafka.Client{Addr: kafka.TCP(bootstrap...), Transport: transport})
	}
}

// By default a writer ignores keys, and asks for no acknowledgement.
func kafkaGoProduce(c *call) (any, error) {
	transport := &kafka.Transport{}
	defer transport.CloseIdleConnections()
	writer := kafka.Writer{
		Addr: kafka.TCP(bootstrap...), Transport: transport, Topic: c.Topic,
		Balancer: &kafka.Hash{}, RequiredAcks: kafka.RequireAll,
	}
	defer writer.Close()
	var messages []kafka.Message
	for _, each := range c.Records {
		messages = append(messages, kafka.Message{Key: []byte(each.Key), Value: []byte(each.Value)})
	}
	return nil, writer.WriteMessages(c.ctx, messages...)
}

func kafkaGoConsume(c *call) (any, error) {
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: bootstrap, Topic: c.Topic, GroupID: c.Group})
	for c.running() {
		m, err := reader.FetchMessage(c.ctx)
		if err == nil {
			c.deliver(int32(m.Partition), m.Offset, m.Key, m.Value)
			err = reader.CommitMessages(c.ctx, m)
		}
		if err != nil {
			log.Println(err)
		}
	}
	return nil, reader.Close()
}

func kafkaGoRead(c *call) (any, error) {
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: bootstrap, Topic: c.Topic, IsolationLevel: kafka.ReadCommitted})
	defer reader.Close()
	if c.Time != 0 {
		if err := reader.SetOffsetAt(c.ctx, time.UnixMilli(c.Time)); err != nil {
			return nil, err
		}
	}
	for {
		m, err := reader.ReadMessage(c.ctx)
		if !c.running() {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		c.deliver(int32(m.Partition), m.Offset, m.Key, m.Value)
		c.reached(m.Offset, m.HighWaterMark)
	}
}
