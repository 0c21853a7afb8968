# HEEDFUL_API_KEY=… GRAFANA_PASSWORD=… docker compose -f docker/compose.yaml up --detach --wait
# See docs/deployment.md.
name: heedful

services:
  heedful:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      HEEDFUL_API_KEY: ${HEEDFUL_API_KEY:?set it to the key that clients must send}
      HEEDFUL_DRAIN_SECONDS: 60
      HF_HUB_OFFLINE: 1
    env_file: # any other option, as HEEDFUL_MAX_CONTEXT=32768
      - path: heedful.env
        required: false
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
    volumes:
      - kernels:/kernels
      - models:/models
      - type: bind
        source: ${HF_HUB_CACHE:-${HF_HOME:-~/.cache/huggingface}/hub}
        target: /models/hub
        read_only: true
        bind:
          create_host_path: false # Docker would make it root's
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    stop_grace_period: 75s # longer than the drain
    restart: unless-stopped
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the admin user}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/heedful.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  api_key:
    environment: HEEDFUL_API_KEY

volumes:
  kernels:
  models:
  prometheus:
  grafana:
