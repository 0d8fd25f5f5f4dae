apiVersion: 1
providers:
  - name: holdover
    type: file
    options:
      path: /etc/grafana/dashboards
