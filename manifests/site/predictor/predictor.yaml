apiVersion: v1
kind: Service
metadata: {name: predictor}
spec:
  selector: {app: predictor}
  ports: [{name: http, port: 8080}, {name: grpc, port: 8081}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: predictor}
spec:
  selector: {matchLabels: {app: predictor}}
  template:
    metadata: {labels: {app: predictor}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      initContainers:
        - name: fetch
          image: otoflow/server
          command: [python, -m, otoflow.cluster.fetch, "s3://models/current", /mnt/models]
          env: &env
            - {name: OTOFLOW_TOKENS, value: /etc/otoflow/tokens.json}
            - {name: OTOFLOW_STORE, value: "s3://feedback"}
            - {name: AWS_ENDPOINT_URL, value: "http://minio:9000"}
            - {name: AWS_ACCESS_KEY_ID, valueFrom: {secretKeyRef: {name: access-key-ids, key: predictor.id}}}
            - {name: AWS_SECRET_ACCESS_KEY, valueFrom: {secretKeyRef: {name: minio-passwords, key: predictor}}}
          resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: model, mountPath: /mnt/models}]
      containers:
        - name: predictor
          image: otoflow/server
          args: [--model_dir=/mnt/models, --host=0.0.0.0]
          env: *env
          ports: [{name: http, containerPort: 8080}, {name: grpc, containerPort: 8081}]
          # A Service goes on sending requests to a pod for some seconds after its deletion.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          startupProbe: {httpGet: {path: /v2/health/ready, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /v2/health/ready, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /v2/health/live, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: model, mountPath: /mnt/models, readOnly: true}
            - {name: tokens, mountPath: /etc/otoflow}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: model, emptyDir: {}}
        - {name: tokens, secret: {secretName: tokens}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: predictor}
spec:
  podSelector: {matchLabels: {app: predictor}}
  policyTypes: [Ingress, Egress]
  ingress: [{ports: [{port: 8080}, {port: 8081}]}]
  egress:
    - to: [{podSelector: {matchLabels: {app: minio}}}]
      ports: [{port: 9000}]
