// The driver of franz-go, Sarama and kafka-go. ../../README.md describes its commands.
//
// Usage: driver franz-go|Sarama|kafka-go BOOTSTRAP
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"runtime/debug"
	"strings"
	"sync"
)

const replicas = 3

var (
	bootstrap []string
	output    sync.Mutex
)

type record struct {
	Key, Value string
}

// A call is one command. Its context ends when the runner stops it.
type call struct {
	ID                          int
	Command, Topic, Group       string
	Output, Ending, Name, Value string
	Count                       int
	Partitions                  int32
	Time                        int64
	Records                     []record
	ctx                         context.Context
}

type handler func(*call) (any, error)

type fields map[string]any

func (c *call) emit(event string, message fields) {
	message["id"], message["event"] = c.ID, event
	output.Lock()
	defer output.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(message); err != nil {
		log.Fatal(err)
	}
}

func (c *call) deliver(partition int32, offset int64, key, value []byte) {
	c.emit("record", fields{"partition": partition, "offset": offset, "key": string(key), "value": string(value)})
}

// reached reports the end if the record at offset is the last before end.
func (c *call) reached(offset, end int64) {
	if offset+1 >= end {
		c.emit("end", fields{})
	}
}

func (c *call) running() bool {
	return c.ctx.Err() == nil
}

func (c *call) run(handle handler) {
	if handle == nil {
		c.emit("unsupported", fields{})
	} else if result, err := handle(c); err != nil {
		c.emit("failed", fields{"error": err.Error()})
	} else {
		c.emit("done", fields{"result": result})
	}
}

func versionOf(module string) handler {
	return func(*call) (any, error) {
		info, _ := debug.ReadBuildInfo()
		for _, dependency := range info.Deps {
			if dependency.Path == module {
				return strings.TrimPrefix(dependency.Version, "v"), nil
			}
		}
		return nil, errors.New(module + " is not in this build")
	}
}

func main() {
	bootstrap = strings.Split(os.Args[2], ",")
	clients := map[string]map[string]handler{"franz-go": franzGo, "Sarama": saramaHandlers, "kafka-go": kafkaGo}
	handlers := clients[os.Args[1]]
	stops := map[int]context.CancelFunc{}
	input := json.NewDecoder(os.Stdin)
	for {
		c := &call{}
		if err := input.Decode(c); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if c.Command == "stop" {
			stops[c.ID]()
			continue
		}
		c.ctx, stops[c.ID] = context.WithCancel(context.Background())
		go c.run(handlers[c.Command])
	}
}
