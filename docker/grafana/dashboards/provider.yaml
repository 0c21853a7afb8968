apiVersion: 1
providers:
  - name: heedful
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
