apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  selector: {app: mlflow}
  ports: [{name: http, port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata: {labels: {app: mlflow}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: mlflow
          image: otoflow/mlflow
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --workers=1
            - --app-name=basic-auth
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
            # Artifacts pass through MLflow, so its accounts guard them and it alone can write a model.
            - --artifacts-destination=s3://otoflow-models
            - --allowed-hosts=mlflow:5000,mlflow.otoflow:5000,mlflow.otoflow.svc:5000,mlflow.otoflow.svc.cluster.local:5000,localhost:*,127.0.0.1:*
          env:
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
            - {name: MLFLOW_AUTH_ADMIN_PASSWORD, valueFrom: {secretKeyRef: {name: mlflow-passwords, key: admin}}}
            - {name: MLFLOW_S3_ENDPOINT_URL, value: "http://minio:9000"}
            - {name: MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE, value: path}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: postgres, key: password}}}
          envFrom: [{secretRef: {name: mlflow}}]
          ports: [{name: http, containerPort: 5000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 12}
          resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: auth, mountPath: /etc/mlflow}, {name: tmp, mountPath: /tmp}]
        - name: accounts
          image: otoflow/mlflow
          command: [sh, -ec]
          args:
            - |
              python -m otoflow.cluster.registry_users http://127.0.0.1:5000 /etc/passwords
              touch /tmp/ready; trap exit TERM; sleep infinity & wait
          readinessProbe: {exec: {command: [test, -f, /tmp/ready]}, periodSeconds: 5, timeoutSeconds: 10}
          resources: {requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: passwords, mountPath: /etc/passwords}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: auth, configMap: {name: mlflow-auth}}
        - {name: passwords, secret: {secretName: mlflow-passwords}}
        - {name: tmp, emptyDir: {}}
