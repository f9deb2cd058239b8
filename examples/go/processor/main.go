// Writes each record in upper case, exactly once: processor SERVERS GROUP SOURCE TARGET
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"log"
	"os"
	"strings"
	"time"

	pb "examples/generated/millrace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const silence = 5 * time.Second // A node that is alive sends something at least every second.
var plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())

func main() {
	servers := strings.Split(os.Args[1], ",")
	join := &pb.Join{Group: os.Args[2], Topics: os.Args[3:4], MemberId: rand.Text(), Keepalive: true}
	for ; ; time.Sleep(100 * time.Millisecond) {
		conn, _ := grpc.NewClient(servers[int(join.Attachment)%len(servers)], plaintext)
		watchdog := time.AfterFunc(silence, func() { conn.Close() })
		join.Attachment++ // Shuts out the last call, and so takes over its partitions at once.
		call, err := pb.NewGroupServiceClient(conn).Consume(context.Background())
		if err == nil {
			call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Join{Join: join}}) // Recv reports any failure.
		}
		for event := new(pb.ConsumeResponse); err == nil; event, err = call.Recv() {
			if in := event.GetRecords(); in != nil {
				for _, record := range in.Records {
					if record.Value != nil { // A record without one deletes its key.
						record.Value = bytes.ToUpper(record.Value)
					}
				}
				out := &pb.Output{Topic: os.Args[4], Records: in.Records}
				transact := &pb.Transact{Outputs: []*pb.Output{out}, Offsets: []*pb.GroupOffset{in.Next}}
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Transact{Transact: transact}})
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Credit{Credit: 1}})
			} else if revoked := event.GetRevoked(); revoked != nil {
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Release{Release: revoked}})
			} else if event.GetPartitionError() != nil {
				log.Print(event)
			}
			watchdog.Reset(silence)
		}
		conn.Close()
		log.Printf("%s: %v", conn.Target(), err)
		says := func(name, value string) bool { return call != nil && strings.Join(call.Trailer()[name], "") == value }
		if says("millrace-retriable", "false") && !says("millrace-code", "ERROR_CODE_MEMBER_FENCED") {
			os.Exit(1)
		}
	}
}
