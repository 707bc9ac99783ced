# Anyone may knock; the predictor answers only those with a token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: predictor}
spec:
  podSelector: {matchLabels: {serving.kserve.io/inferenceservice: otoflow}}
  policyTypes: [Ingress, Egress]
  ingress: [{ports: [{port: 8080}, {port: 8081}]}]
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow}}
          podSelector: {matchLabels: {app: minio}}
      ports: [{port: 9000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deployer}
spec:
  podSelector: {matchLabels: {app: deployer}}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: otoflow}}
          podSelector: {matchLabels: {app: mlflow}}
      ports: [{port: 5000}]
    # The API server is no pod that a policy could select, so only its usual ports can be named.
    - ports: [{port: 443}, {port: 6443}]
