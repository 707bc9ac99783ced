apiVersion: v1
kind: ServiceAccount
metadata: {name: predictor}
automountServiceAccountToken: false
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata: {name: otoflow}
spec:
  supportedModelFormats: [{name: otoflow, version: "1"}]
  protocolVersions: [v2, v1, grpc-v2]
  containers:
    # The deployer gives the pod's storage initializer this image, environment and security context.
    - name: kserve-container
      image: otoflow/server
      args: [--model_dir=/mnt/models, --host=0.0.0.0]
      env:
        - {name: OTOFLOW_TOKENS, value: /etc/otoflow/tokens.json}
        - {name: OTOFLOW_STORE, value: "s3://store"}
        - {name: AWS_ENDPOINT_URL, value: "http://minio.otoflow.svc:9000"}
      envFrom: [{secretRef: {name: predictor}}]
      # KServe's Service offers the first as port 80, and the others under their own numbers.
      ports:
        - {name: http, containerPort: 8080, protocol: TCP}
        - {name: grpc, containerPort: 8081, protocol: TCP}
      startupProbe: {httpGet: {path: /v2/health/ready, port: 8080}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
      readinessProbe: {httpGet: {path: /v2/health/ready, port: 8080}, timeoutSeconds: 5}
      livenessProbe: {httpGet: {path: /v2/health/live, port: 8080}, timeoutSeconds: 10, failureThreshold: 6}
      # A Service goes on sending requests to a pod for some seconds after its deletion.
      lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: tokens, mountPath: /etc/otoflow}, {name: tmp, mountPath: /tmp}]
  volumes:
    - {name: tokens, secret: {secretName: tokens}}
    - {name: tmp, emptyDir: {}}
