apiVersion: v1
kind: ServiceAccount
metadata: {name: deployer}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: deployer}
rules:
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], resourceNames: [otoflow], verbs: [get, create, patch]}
  - {apiGroups: [serving.kserve.io], resources: [servingruntimes], resourceNames: [otoflow], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [otoflow-predictor], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: deployer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: deployer}
subjects: [{kind: ServiceAccount, name: deployer}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: deployer}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: deployer}}
  template:
    metadata: {labels: {app: deployer}}
    spec:
      serviceAccountName: deployer
      containers:
        - name: deployer
          image: otoflow/server
          command: [python, -m, otoflow_serving.deployer]
          args:
            - --template=/etc/otoflow/inferenceservice.yaml
            - --namespace=otoflow-serving
            - --heartbeat=/tmp/heartbeat
            - --artifact-root=s3://otoflow-models
            # KServe gives a canary traffic only through a Gateway API route, which this service lacks.
            - --canary-percent=0
          env: [{name: MLFLOW_TRACKING_URI, value: "http://mlflow.otoflow.svc:5000"}]
          envFrom: [{secretRef: {name: deployer}}]
          livenessProbe:
            exec: {command: [python, -c, "import os, time; assert time.time() - os.path.getmtime('/tmp/heartbeat') < 600"]}
            initialDelaySeconds: 600
            periodSeconds: 60
            timeoutSeconds: 30
          resources: {requests: {cpu: 20m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: template, mountPath: /etc/otoflow}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: template, configMap: {name: inferenceservice}}
        - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
