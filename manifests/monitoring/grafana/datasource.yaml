# For /etc/grafana/provisioning/datasources/, where Grafana has no Prometheus yet. It fills in the variable.
apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      timeInterval: 15s
