spring:
  main:
    banner-mode: off
  kafka:
    bootstrap-servers: ${bootstrap:localhost:9092}
    producer:
      key-serializer: org.apache.kafka.common.serialization.StringSerializer
      value-serializer: org.apache.kafka.common.serialization.StringSerializer
      properties:
        partitioner.class: org.apache.kafka.clients.producer.RoundRobinPartitioner
    consumer:
      key-deserializer: org.apache.kafka.common.serialization.StringDeserializer
      value-deserializer: org.apache.kafka.common.serialization.StringDeserializer
      auto-offset-reset: earliest
      heartbeat-interval: 1s
      properties:
        # A killed instance holds its partitions for this long, which is 45 s by default.
        session.timeout.ms: 6000
