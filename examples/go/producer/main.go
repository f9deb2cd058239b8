// Stores each line of standard input once, keyed by its first word: producer SERVERS TOPIC
package main

import (
	"context"
	"io"
	"log"
	"os"
	"strings"
	"time"

	pb "examples/generated/millrace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

const silence = 5 * time.Second // A node that is alive answers at least every second.
var plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())

func main() {
	var records []*pb.Record
	input, _ := io.ReadAll(os.Stdin)
	isBreak := func(r rune) bool { return r == '\r' || r == '\n' }
	for _, line := range strings.FieldsFunc(strings.TrimPrefix(string(input), "\ufeff"), isBreak) {
		key, _, _ := strings.Cut(line, " ")
		records = append(records, &pb.Record{Key: []byte(key), Value: []byte(line)})
	}
	servers, end := strings.Split(os.Args[1], ","), uint64(len(records))
	var producer *pb.CreateProducerResponse
	for attempt, acknowledged := 0, uint64(0); acknowledged < end; attempt++ {
		conn, _ := grpc.NewClient(servers[attempt%len(servers)], plaintext)
		watchdog := time.AfterFunc(silence, func() { conn.Close() })
		client, trailer := pb.NewRecordServiceClient(conn), metadata.MD{}
		call, err := client.Publish(context.Background(), grpc.Trailer(&trailer))
		if err == nil && producer == nil {
			producer, err = client.CreateProducer(context.Background(), &pb.CreateProducerRequest{}, grpc.Trailer(&trailer))
		}
		// A record's number is its index, so a new call goes on from `acknowledged`.
		go func(n uint64, id int64, err error) {
			for ; n < end && err == nil; n += 100 {
				next := records[n:min(n+100, end)]
				err = call.Send(&pb.PublishRequest{Topic: os.Args[2], ProducerId: id, Sequence: n, Records: next})
			}
		}(acknowledged, producer.GetProducerId(), err)
		for err == nil && acknowledged < end {
			var response *pb.PublishResponse
			response, err = call.Recv()
			acknowledged = max(acknowledged, response.GetAcknowledged())
			watchdog.Reset(silence)
		}
		if conn.Close(); err != nil {
			log.Printf("%s, after %d records: %v", conn.Target(), acknowledged, err)
			if strings.Join(trailer["millrace-retriable"], "") == "false" {
				os.Exit(1)
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
}
