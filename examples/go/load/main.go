// Publishes 1 KiB records as fast as it can, and prints the megabytes a second: load SERVER TOPIC COUNT
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	pb "examples/generated/millrace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	conn := must(grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials())))
	client, count := pb.NewRecordServiceClient(conn), must(strconv.ParseUint(os.Args[3], 10, 64))
	producer := must(client.CreateProducer(context.Background(), &pb.CreateProducerRequest{})).ProducerId
	records := make([]*pb.Record, 500)
	for i := range records {
		records[i] = &pb.Record{Value: make([]byte, 1024)}
		rand.Read(records[i].Value)
	}
	began, call := time.Now(), must(client.Publish(context.Background()))
	go func() {
		var err error // Recv reports any failure.
		for n := uint64(0); n < count && err == nil; n += 500 {
			err = call.Send(&pb.PublishRequest{Topic: os.Args[2], ProducerId: producer, Sequence: n, Records: records[:min(500, count-n)]})
		}
	}()
	for must(call.Recv()).Acknowledged < count {
	}
	fmt.Println(float64(count) * 1024 / 1e6 / time.Since(began).Seconds())
}
