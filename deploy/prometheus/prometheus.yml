# Scrapes the nodes of compose.yaml. docs/monitoring.md says what to add for nodes with TLS and a login.

global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: millrace
    static_configs:
      - targets: ["node-1:7600", "node-2:7600", "node-3:7600"]
