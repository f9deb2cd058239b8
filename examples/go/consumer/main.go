// Prints a topic's records as a member of a group: consumer SERVERS GROUP TOPIC
package main

import (
	"context"
	"crypto/rand"
	"fmt"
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
	unprinted := map[string]uint64{} // What was not committed comes again in a new call.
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
				partition := in.Next.Partition.String()
				for _, record := range in.Records {
					if record.GetOffset() >= unprinted[partition] {
						fmt.Println(string(record.Value))
						unprinted[partition] = record.GetOffset() + 1
					}
				}
				commit := &pb.Commit{Offsets: []*pb.GroupOffset{in.Next}}
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Commit{Commit: commit}})
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Credit{Credit: 1}})
			} else if revoked := event.GetRevoked(); revoked != nil {
				call.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Release{Release: revoked}})
			} else if event.GetPartitionError() != nil || event.GetCommitted().GetError() != nil {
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
