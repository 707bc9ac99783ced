apiVersion: kubeflow.org/v1
kind: Profile
metadata: {name: otoflow-pipelines}
spec:
  owner: {kind: User, name: user@example.com}
---
# Made here so that the settings below can be applied at once. Kubeflow adopts it, as the owners agree.
apiVersion: v1
kind: Namespace
metadata:
  name: otoflow-pipelines
  annotations: {owner: user@example.com}
  labels: {istio-injection: enabled}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: otoflow-pipeline, namespace: otoflow-pipelines}
data:
  OTOFLOW_STORE: s3://store
  AWS_ENDPOINT_URL: http://minio.otoflow.svc:9000
  MLFLOW_TRACKING_URI: http://mlflow.otoflow.svc:5000
