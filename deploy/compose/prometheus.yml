global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - /etc/prometheus/holdover-alerts.yml

scrape_configs:
  - job_name: holdover
    static_configs:
      - targets: ["holdover:9673"]
