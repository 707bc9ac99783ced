apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: minio}
spec:
  podSelector: {matchLabels: {app: minio}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: mlflow}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow-pipelines}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow-serving}}
          podSelector: {matchLabels: {serving.kserve.io/inferenceservice: otoflow}}
      ports: [{port: 9000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: postgres}
spec:
  podSelector: {matchLabels: {app: postgres}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: mlflow}}}]
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow}
spec:
  podSelector: {matchLabels: {app: mlflow}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow-pipelines}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow-serving}}
          podSelector: {matchLabels: {app: deployer}}
      ports: [{port: 5000}]
  egress:
    - to: [{podSelector: {matchLabels: {app: postgres}}}]
      ports: [{port: 5432}]
    - to: [{podSelector: {matchLabels: {app: minio}}}]
      ports: [{port: 9000}]
---
# Hospitals dial in from anywhere; mutual TLS decides who stays.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: flare}
spec:
  podSelector: {matchLabels: {app: flare}}
  policyTypes: [Ingress]
  ingress: [{ports: [{port: 8002}]}]
