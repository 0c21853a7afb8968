global:
  scrape_interval: 10s

scrape_configs:
  - job_name: heedful
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["heedful:8000"]
