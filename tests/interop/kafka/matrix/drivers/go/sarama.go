package main

import (
	"context"
	"log"
	"maps"
	"slices"

	"github.com/IBM/sarama"
)

var saramaHandlers = map[string]handler{
	"version": versionOf("github.com/IBM/sarama"),
	"produce": saramaProduce,
	"consume": saramaConsume,
	"read":    saramaRead,
	"relay":   saramaRelay,
	"create_topic": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		settings := map[string]*string{c.Name: &c.Value}
		detail := sarama.TopicDetail{NumPartitions: c.Partitions, ReplicationFactor: replicas, ConfigEntries: settings}
		return nil, admin.CreateTopic(c.Topic, &detail, false)
	}),
	"list_topics": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		topics, err := admin.ListTopics()
		return slices.Collect(maps.Keys(topics)), err
	}),
	"count_partitions": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		topics, err := admin.DescribeTopics([]string{c.Topic})
		if err != nil {
			return nil, err
		}
		return len(topics[0].Partitions), nil
	}),
	"add_partitions": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		return nil, admin.CreatePartitions(c.Topic, c.Partitions, nil, false)
	}),
	"get_setting": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		settings, err := admin.DescribeConfig(sarama.ConfigResource{Type: sarama.TopicResource, Name: c.Topic})
		for _, setting := range settings {
			if setting.Name == c.Name {
				return setting.Value, nil
			}
		}
		return nil, err
	}),
	"set_setting": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		changes := map[string]sarama.IncrementalAlterConfigsEntry{c.Name: {Value: &c.Value}}
		return nil, admin.IncrementalAlterConfig(sarama.TopicResource, c.Topic, changes, false)
	}),
	"delete_topic": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		return nil, admin.DeleteTopic(c.Topic)
	}),
	"list_groups": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		groups, err := admin.ListConsumerGroups()
		return slices.AppendSeq([]string{}, maps.Keys(groups)), err
	}),
	"describe_group": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		groups, err := admin.DescribeConsumerGroups([]string{c.Group})
		if err != nil {
			return nil, err
		}
		return fields{"state": groups[0].State, "members": len(groups[0].Members)}, nil
	}),
	"group_offset": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		offsets, err := admin.ListConsumerGroupOffsets(c.Group, map[string][]int32{c.Topic: {0}})
		if err != nil {
			return nil, err
		}
		return offsets.GetBlock(c.Topic, 0).Offset, nil
	}),
	"rewind_group": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		start := map[string]map[int32]sarama.OffsetAndMetadata{c.Topic: {0: {Offset: 0, LeaderEpoch: -1}}}
		_, err := admin.AlterConsumerGroupOffsets(c.Group, start, nil)
		return nil, err
	}),
	"delete_group": saramaAdmin(func(c *call, admin sarama.ClusterAdmin) (any, error) {
		return nil, admin.DeleteConsumerGroup(c.Group)
	}),
}

func saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Producer.Return.Successes = true
	return config
}

func saramaAdmin(ask func(*call, sarama.ClusterAdmin) (any, error)) handler {
	return func(c *call) (any, error) {
		admin, err := sarama.NewClusterAdmin(bootstrap, sarama.NewConfig())
		if err != nil {
			return nil, err
		}
		defer admin.Close()
		return ask(c, admin)
	}
}

func saramaMessage(topic string, key, value []byte) *sarama.ProducerMessage {
	return &sarama.ProducerMessage{Topic: topic, Key: sarama.ByteEncoder(key), Value: sarama.ByteEncoder(value)}
}

func saramaProduce(c *call) (any, error) {
	producer, err := sarama.NewSyncProducer(bootstrap, saramaConfig())
	if err != nil {
		return nil, err
	}
	defer producer.Close()
	var messages []*sarama.ProducerMessage
	for _, each := range c.Records {
		messages = append(messages, saramaMessage(c.Topic, []byte(each.Key), []byte(each.Value)))
	}
	return nil, producer.SendMessages(messages)
}

// saramaMember is told each message of a group's member.
type saramaMember func(sarama.ConsumerGroupSession, *sarama.ConsumerMessage)

func (saramaMember) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaMember) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (handle saramaMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		handle(session, message)
	}
	return nil
}

func saramaJoin(ctx context.Context, c *call, config *sarama.Config, member saramaMember) error {
	group, err := sarama.NewConsumerGroup(bootstrap, c.Group, config)
	if err != nil {
		return err
	}
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{c.Topic}, member); err != nil {
			log.Println(err)
		}
	}
	return group.Close()
}

func saramaConsume(c *call) (any, error) {
	return nil, saramaJoin(c.ctx, c, saramaConfig(), func(session sarama.ConsumerGroupSession, m *sarama.ConsumerMessage) {
		c.deliver(m.Partition, m.Offset, m.Key, m.Value)
		session.MarkMessage(m, "")
	})
}

func saramaRead(c *call) (any, error) {
	config := saramaConfig()
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	client, err := sarama.NewClient(bootstrap, config)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	start := sarama.OffsetOldest
	if c.Time != 0 {
		if start, err = client.GetOffset(c.Topic, 0, c.Time); err != nil {
			return nil, err
		}
	}
	consumer, err := sarama.NewConsumerFromClient(client)
	if err != nil {
		return nil, err
	}
	partition, err := consumer.ConsumePartition(c.Topic, 0, start)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(c.ctx, partition.AsyncClose)
	for m := range partition.Messages() {
		c.deliver(m.Partition, m.Offset, m.Key, m.Value)
		c.reached(m.Offset, partition.HighWaterMarkOffset())
	}
	return nil, nil
}

func saramaRelay(c *call) (any, error) {
	config := saramaConfig()
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	config.Consumer.Offsets.AutoCommit.Enable = false
	config.Producer.Transaction.ID = c.Group
	config.Producer.Idempotent = true
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Net.MaxOpenRequests = 1
	producer, err := sarama.NewSyncProducer(bootstrap, config)
	if err != nil {
		return nil, err
	}
	defer producer.Close()
	var copies []*sarama.ProducerMessage
	transact := func(session sarama.ConsumerGroupSession, last *sarama.ConsumerMessage) error {
		if err := producer.BeginTxn(); err != nil {
			return err
		}
		if err := producer.SendMessages(copies); err != nil {
			return err
		}
		member := sarama.NewConsumerGroupMetadataFromSession(session, c.Group, nil)
		if err := producer.AddMessageToTxnWithGroupMetadata(last, member, nil); err != nil {
			return err
		}
		switch c.Ending {
		case "commit":
			return producer.CommitTxn()
		case "abort":
			return producer.AbortTxn()
		}
		return nil
	}
	ctx, leave := context.WithCancel(c.ctx)
	defer leave()
	var outcome error
	err = saramaJoin(ctx, c, config, func(session sarama.ConsumerGroupSession, m *sarama.ConsumerMessage) {
		if copies = append(copies, saramaMessage(c.Output, m.Key, m.Value)); len(copies) == c.Count {
			outcome = transact(session, m)
			leave()
		}
	})
	if err != nil {
		return nil, err
	}
	return nil, outcome
}
