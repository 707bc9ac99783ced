# The objects keep the name of the MinIO server of release 0.2.0. Applying them therefore stops that server
# and mounts its volume, whose buckets are migrated before the port opens.
apiVersion: v1
kind: Service
metadata: {name: minio}
spec:
  selector: {app: minio}
  ports: [{name: http, port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minio}
spec:
  strategy: {type: Recreate}
  progressDeadlineSeconds: 86400
  selector: {matchLabels: {app: minio}}
  template:
    metadata: {labels: {app: minio}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: minio
          image: otoflow/object-store
          args: [/data, /etc/accounts/accounts.yaml, /etc/keys, --public]
          ports: [{name: http, containerPort: 9000}]
          # Allows a migration a week.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 302400}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, failureThreshold: 12}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {requests: {cpu: 50m, memory: 256Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: accounts, mountPath: /etc/accounts}
            - {name: keys, mountPath: /etc/keys}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: minio}}
        - {name: accounts, configMap: {name: minio-accounts}}
        - {name: keys, projected: {sources: [{secret: {name: minio-passwords}}, {secret: {name: access-key-ids}}]}}
        - {name: tmp, emptyDir: {}}
