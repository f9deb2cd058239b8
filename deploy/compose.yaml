# Three nodes for clients on this machine, at the same ports as `millrace dev`:
#
#   docker compose --file deploy/compose.yaml up --detach --wait
#
# gRPC is at 127.0.0.1:7400, Kafka at 127.0.0.1:9092, and the console at http://127.0.0.1:7600. Containers on its network
# use node-1:7400 and node-1:19092. With `--profile prometheus`, Prometheus is at http://127.0.0.1:9090.
#
# There is no login, so the ports are published on loopback alone. See docs/security.md before you change that.

name: millrace

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    MILLRACE_LISTEN: 0.0.0.0:7400
    MILLRACE_PEER_LISTEN: 0.0.0.0:7500
    MILLRACE_HTTP_LISTEN: 0.0.0.0:7600
    MILLRACE_KAFKA_LISTEN: host=0.0.0.0:9092,inside=0.0.0.0:19092
    MILLRACE_PEERS: 1=node-1:7500,2=node-2:7500,3=node-3:7500
    MILLRACE_ALLOW_UNAUTHENTICATED: "true"
    # The restart policy below starts a container again whenever it exits.
    MILLRACE_IDLE_AFTER_DECOMMISSION: "true"
  healthcheck:
    test: [CMD, millrace, cluster, status, --check, --timeout=2s]
    interval: 5s
    start_period: 1m
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  node-1:
    <<: *node
    command:
      - serve
      - --node-id=1
      - --advertise=127.0.0.1:7400
      - --kafka-advertise=host=127.0.0.1:9092,inside=node-1:19092
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:9092:9092", "127.0.0.1:7600:7600"]
    volumes: ["node-1:/data"]

  node-2:
    <<: *node
    command:
      - serve
      - --node-id=2
      - --advertise=127.0.0.1:7401
      - --kafka-advertise=host=127.0.0.1:9093,inside=node-2:19092
    ports: ["127.0.0.1:7401:7400", "127.0.0.1:9093:9092", "127.0.0.1:7601:7600"]
    volumes: ["node-2:/data"]

  node-3:
    <<: *node
    command:
      - serve
      - --node-id=3
      - --advertise=127.0.0.1:7402
      - --kafka-advertise=host=127.0.0.1:9094,inside=node-3:19092
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:9094:9092", "127.0.0.1:7602:7600"]
    volumes: ["node-3:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]
    restart: unless-stopped

volumes:
  node-1:
  node-2:
  node-3:
