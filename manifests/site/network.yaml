apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: site}
spec:
  podSelector: {matchLabels: {app: site}}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: minio}}}]
      ports: [{port: 9000}]
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow}}
          podSelector: {matchLabels: {app: flare}}
      ports: [{port: 8002}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: minio}
spec:
  podSelector: {matchLabels: {app: minio}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [site, predictor]}]}}]
      ports: [{port: 9000}]
