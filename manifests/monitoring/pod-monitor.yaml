apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: otoflow}
spec:
  selector: {matchLabels: {serving.kserve.io/inferenceservice: otoflow}}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization: {credentials: {name: prometheus, key: token}}
