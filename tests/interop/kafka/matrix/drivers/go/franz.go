package main

import (
	"context"
	"errors"
	"log"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

var franzGo = map[string]handler{
	"version": versionOf("github.com/twmb/franz-go"),
	"produce": franzProduce,
	"consume": franzConsume,
	"read":    franzRead,
	"relay":   franzRelay,
	"create_topic": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		_, err := admin.CreateTopic(c.ctx, c.Partitions, replicas, map[string]*string{c.Name: &c.Value}, c.Topic)
		return nil, err
	}),
	"list_topics": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		topics, err := admin.ListTopics(c.ctx)
		return topics.Names(), err
	}),
	"count_partitions": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		topics, err := admin.ListTopics(c.ctx, c.Topic)
		return len(topics[c.Topic].Partitions), err
	}),
	"add_partitions": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		answers, err := admin.UpdatePartitions(c.ctx, int(c.Partitions), c.Topic)
		return nil, errors.Join(err, answers.Error())
	}),
	"get_setting": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		topics, err := admin.DescribeTopicConfigs(c.ctx, c.Topic)
		for _, topic := range topics {
			for _, setting := range topic.Configs {
				if setting.Key == c.Name {
					return setting.Value, nil
				}
			}
		}
		return nil, err
	}),
	"set_setting": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		answers, err := admin.AlterTopicConfigs(c.ctx, []kadm.AlterConfig{{Name: c.Name, Value: &c.Value}}, c.Topic)
		if err != nil {
			return nil, err
		}
		return nil, answers[0].Err
	}),
	"delete_topic": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		_, err := admin.DeleteTopic(c.ctx, c.Topic)
		return nil, err
	}),
	"list_groups": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		groups, err := admin.ListGroups(c.ctx)
		return groups.Groups(), err
	}),
	"describe_group": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		groups, err := admin.DescribeGroups(c.ctx, c.Group)
		return fields{"state": groups[c.Group].State, "members": len(groups[c.Group].Members)}, err
	}),
	"group_offset": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		offsets, err := admin.FetchOffsets(c.ctx, c.Group)
		return offsets[c.Topic][0].At, err
	}),
	"rewind_group": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		starts, err := admin.ListStartOffsets(c.ctx, c.Topic)
		if err != nil {
			return nil, err
		}
		return nil, admin.CommitAllOffsets(c.ctx, c.Group, starts.Offsets())
	}),
	"delete_group": franzAdmin(func(c *call, admin *kadm.Client) (any, error) {
		_, err := admin.DeleteGroup(c.ctx, c.Group)
		return nil, err
	}),
}

func withFranz(use func(*kgo.Client) error, options ...kgo.Opt) error {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(bootstrap...))...)
	if err != nil {
		return err
	}
	defer client.Close()
	return use(client)
}

func franzAdmin(ask func(*call, *kadm.Client) (any, error)) handler {
	return func(c *call) (result any, err error) {
		err = withFranz(func(client *kgo.Client) error {
			result, err = ask(c, kadm.NewClient(client))
			return err
		})
		return result, err
	}
}

func franzProduce(c *call) (any, error) {
	var records []*kgo.Record
	for _, each := range c.Records {
		records = append(records, &kgo.Record{Topic: c.Topic, Key: []byte(each.Key), Value: []byte(each.Value)})
	}
	return nil, withFranz(func(client *kgo.Client) error {
		return client.ProduceSync(c.ctx, records...).FirstErr()
	})
}

func franzPoll(c *call, client *kgo.Client) kgo.Fetches {
	fetches := client.PollFetches(c.ctx)
	fetches.EachError(func(topic string, partition int32, err error) { log.Println(topic, partition, err) })
	return fetches
}

func franzConsume(c *call) (any, error) {
	return nil, withFranz(func(client *kgo.Client) error {
		for c.running() {
			franzPoll(c, client).EachRecord(func(r *kgo.Record) { c.deliver(r.Partition, r.Offset, r.Key, r.Value) })
		}
		return client.CommitUncommittedOffsets(context.Background())
	}, kgo.ConsumerGroup(c.Group), kgo.ConsumeTopics(c.Topic))
}

// franz-go shows its position only through records, so the reader asks for the markers too.
func franzRead(c *call) (any, error) {
	start := kgo.NewOffset().AtStart()
	if c.Time != 0 {
		start = kgo.NewOffset().AfterMilli(c.Time)
	}
	partitions := kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{c.Topic: {0: start}})
	return nil, withFranz(func(client *kgo.Client) error {
		for c.running() {
			franzPoll(c, client).EachPartition(func(partition kgo.FetchTopicPartition) {
				for _, r := range partition.Records {
					if !r.Attrs.IsControl() {
						c.deliver(r.Partition, r.Offset, r.Key, r.Value)
					}
					c.reached(r.Offset, partition.LastStableOffset)
				}
			})
		}
		return nil
	}, partitions, kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords())
}

func franzRelay(c *call) (any, error) {
	session, err := kgo.NewGroupTransactSession(
		kgo.SeedBrokers(bootstrap...), kgo.TransactionalID(c.Group), kgo.ConsumerGroup(c.Group),
		kgo.ConsumeTopics(c.Topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	if err != nil {
		return nil, err
	}
	defer session.Close()
	if err := session.Begin(); err != nil {
		return nil, err
	}
	var copies []*kgo.Record
	for len(copies) < c.Count && c.running() {
		franzPoll(c, session.Client()).EachRecord(func(r *kgo.Record) {
			copies = append(copies, &kgo.Record{Topic: c.Output, Key: r.Key, Value: r.Value})
		})
	}
	if err := session.ProduceSync(c.ctx, copies...).FirstErr(); err != nil || c.Ending == "none" {
		return nil, err
	}
	_, err = session.End(c.ctx, c.Ending == "commit")
	return nil, err
}
