# For a Prometheus beside `otoflow serve` on one machine. On a cluster, Kustomize wires in the same rules.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - rules/*.yaml
scrape_configs:
  - job_name: otoflow
    static_configs:
      - targets: ["127.0.0.1:8080"]
