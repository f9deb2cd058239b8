// A test against a broker of its own. It needs `millrace` on the PATH.
package orders_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	pb "examples/generated/millrace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

func startBroker(t *testing.T) string {
	broker := exec.Command("millrace", "dev", "--ephemeral", "--topic", "orders:1", "--json")
	broker.Stderr = os.Stderr
	output, _ := broker.StdoutPipe()
	if err := broker.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		broker.Process.Signal(os.Interrupt)
		broker.Wait()
	})
	var addresses struct{ Servers string }
	if err := json.NewDecoder(output).Decode(&addresses); err != nil {
		t.Fatal(err)
	}
	return addresses.Servers
}

func TestAnOrderComesBack(t *testing.T) {
	conn, err := grpc.NewClient(startBroker(t), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	client := pb.NewRecordServiceClient(conn)
	order := &pb.ProduceRequest{Topic: "orders", Records: []*pb.Record{{Value: []byte("ann tea")}}}
	if _, err := client.Produce(t.Context(), order); err != nil {
		t.Fatal(err)
	}
	fetched, err := client.Fetch(t.Context(), &pb.FetchRequest{Topic: "orders"})
	if len(fetched.GetRecords()) != 1 || string(fetched.Records[0].Value) != "ann tea" {
		t.Fatal(fetched, err)
	}
}
