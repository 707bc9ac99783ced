# The MinIO server of release 0.2.0, whose binary the image object-store has for the migration.
apiVersion: apps/v1
kind: Deployment
metadata: {name: minio}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: minio}}
  template:
    metadata: {labels: {app: minio}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: minio
          image: otoflow/object-store:VERSION
          command: [minio, server, /data/objects, --quiet]
          env:
            - {name: MINIO_ROOT_USER, value: root}
            - {name: MINIO_ROOT_PASSWORD, value: "ROOT_SECRET"}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_BROWSER, value: "off"}
          readinessProbe: {httpGet: {path: /minio/health/cluster, port: 9000}, periodSeconds: 2}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: minio}}]
