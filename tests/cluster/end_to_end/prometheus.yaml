apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: otoflow-prometheus}
spec:
  podSelector: {matchLabels: {app: otoflow-prometheus}}
  policyTypes: [Egress]
  egress: [{}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: otoflow-prometheus}
spec:
  selector: {matchLabels: {app: otoflow-prometheus}}
  template:
    metadata: {labels: {app: otoflow-prometheus}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args: [--config.file=/config/config.yaml, --storage.tsdb.path=/data]
          readinessProbe: {httpGet: {path: /-/ready, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: token, mountPath: /token}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: otoflow-prometheus}}
        - {name: token, secret: {secretName: TOKEN_SECRET}}
        - {name: data, emptyDir: {}}
