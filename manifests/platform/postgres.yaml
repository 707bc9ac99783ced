apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: postgres}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec:
  selector: {app: postgres}
  ports: [{name: postgres, port: 5432}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 999}
      containers:
        - name: postgres
          image: postgres:15-bookworm
          # MLflow's role is no superuser, and the database takes its place only once it is whole.
          command: [sh, -ec]
          args:
            - |
              if [ ! -d /data/database ]; then
                rm -rf /data/new
                initdb -D /data/new --auth=reject --encoding=UTF8 --locale=C
                printf '%s\n' "CREATE ROLE mlflow LOGIN PASSWORD '$PASSWORD'" "CREATE DATABASE mlflow OWNER mlflow" |
                  postgres --single -D /data/new -c exit_on_error=on postgres
                printf '%s\n' "local all all trust" "host mlflow mlflow all scram-sha-256" > /data/new/pg_hba.conf
                mv /data/new /data/database
              fi
              chmod 700 /data/database
              exec postgres -D /data/database -h '*' -k /tmp
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: postgres, key: password}}}
            - {name: PGHOST, value: /tmp}
          ports: [{name: postgres, containerPort: 5432}]
          lifecycle: {preStop: {exec: {command: [pg_ctl, stop, -D, /data/database, -m, fast]}}}
          readinessProbe: {exec: {command: [pg_isready, -U, mlflow]}, periodSeconds: 5, timeoutSeconds: 10}
          livenessProbe: {exec: {command: [pg_isready, -U, mlflow]}, timeoutSeconds: 10, failureThreshold: 60}
          resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: postgres}}
        - {name: tmp, emptyDir: {}}
