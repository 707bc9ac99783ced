apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: minio, namespace: otoflow}
spec: {resources: {requests: {storage: 500Gi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: postgres, namespace: otoflow}
spec: {resources: {requests: {storage: 20Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minio, namespace: otoflow}
spec:
  template:
    spec:
      containers: [{name: minio, resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 4Gi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres, namespace: otoflow}
spec:
  template:
    spec:
      containers: [{name: postgres, resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 2Gi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow, namespace: otoflow}
spec:
  template:
    spec:
      containers: [{name: mlflow, resources: {requests: {cpu: 500m, memory: 2Gi}, limits: {memory: 4Gi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: flare, namespace: otoflow}
spec:
  template:
    spec:
      containers: [{name: flare, resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 8Gi}}}]
