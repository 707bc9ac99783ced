apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: minio}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
