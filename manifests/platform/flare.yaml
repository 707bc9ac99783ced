# The NVFlare server only relays between the coordinator and the sites, so it keeps nothing.
apiVersion: v1
kind: Service
metadata: {name: flare}
spec:
  selector: {app: flare}
  ports: [{name: tls, port: 8002}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: flare}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: flare}}
  template:
    metadata: {labels: {app: flare}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: flare
          image: otoflow/site
          args: [server, --kit, /etc/otoflow/kit, --listen, 0.0.0.0]
          ports: [{name: tls, containerPort: 8002}]
          startupProbe: {tcpSocket: {port: tls}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {tcpSocket: {port: tls}, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: tls}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: kit, mountPath: /etc/otoflow/kit}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: kit, secret: {secretName: server-kit, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
