# Put your hosts in the place of these. The rules and the dashboard expect these job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: nvstore-meta
    static_configs:
      - targets: ["meta1.example.org:7422"]
  - job_name: nvstore-storage
    static_configs:
      - targets: ["store1.example.org:7423", "store2.example.org:7423"]
  # Mounts with -o metrics=HOST:PORT, and exports with --metrics.
  - job_name: nvstore-client
    static_configs:
      - targets: ["gpu1.example.org:7424"]
