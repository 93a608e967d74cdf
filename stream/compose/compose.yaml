# Kafka, a worker, Prometheus and Grafana on one machine, for trying things out:
#   BUNDLE=/path/to/bundle docker compose -f stream/compose/compose.yaml up --build
# Feed the topic `posts` at 127.0.0.1:9092, and open http://127.0.0.1:3000.
name: foldstream
services:
  kafka:
    image: apache/kafka:4.3.2
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  worker:
    build: {context: ../.., dockerfile: stream/Dockerfile}
    command: [serve, /bundle]
    environment:
      FOLDSTREAM_BROKERS: kafka:19092
      FOLDSTREAM_INPUT_TOPIC: posts
      FOLDSTREAM_OUTPUT_TOPIC: predictions
    volumes: ["${BUNDLE:?Set BUNDLE to the absolute path of a bundle}:/bundle:ro", "state:/state"]
    depends_on: [kafka]
    restart: on-failure
    stop_grace_period: 130s
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/foldstream.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../../helm/files/dashboard.json:/etc/grafana/foldstream.json:ro
volumes:
  state: {}
