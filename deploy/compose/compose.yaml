# RabbitMQ, Holdover, Prometheus and Grafana, for trying things out:  docker compose up --build
#
# The passwords are public, so every port is bound to loopback.
name: holdover

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    # The node's data folder is named after its host.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: demo
      RABBITMQ_DEFAULT_PASS: demo
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq

  # Creates Holdover's user, with rights on its own names and on the exchange "delayed".
  broker-user:
    image: curlimages/curl:8.16.0
    entrypoint: [curl]
    command:
      - --fail-with-body
      - --no-progress-meter
      - --retry=60
      - --retry-delay=2
      - --retry-all-errors
      - --user=demo:demo
      - >-
        --json={
        "users": [{"name": "holdover", "password": "holdover-demo", "tags": []}],
        "permissions": [{"user": "holdover", "vhost": "/",
        "configure": "^holdover\\.|^delayed$$", "write": "^holdover\\.|^delayed$$", "read": "^holdover\\."}]
        }
      - http://rabbitmq:15672/api/definitions
    depends_on: [rabbitmq]

  holdover:
    image: holdover:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    # There is no published image, and one of this name on Docker Hub would be a stranger's.
    pull_policy: build
    environment:
      HOLDOVER_AMQP_URL: amqp://holdover:holdover-demo@rabbitmq:5672
      HOLDOVER_DELAYED_EXCHANGE: delayed:topic
      HOLDOVER_TOKEN: holdover-demo-token
    ports:
      - 127.0.0.1:5673:5673
      - 127.0.0.1:9673:9673
    volumes:
      - holdover:/var/lib/holdover
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Longer than --shutdown-timeout.
    stop_grace_period: 30s
    depends_on:
      broker-user:
        condition: service_completed_successfully

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../grafana/alerts.yml:/etc/prometheus/holdover-alerts.yml:ro

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/holdover.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/holdover.yml:ro
      - ../../grafana/dashboard.json:/etc/grafana/dashboards/holdover.json:ro

volumes:
  rabbitmq:
  holdover:
