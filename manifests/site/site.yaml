apiVersion: v1
kind: ServiceAccount
metadata: {name: site}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: site}
spec:
  strategy: {type: Recreate}
  # Enrolling a large archive takes longer than the ten minutes that a rollout is usually given.
  progressDeadlineSeconds: 86400
  selector: {matchLabels: {app: site}}
  template:
    metadata: {labels: {app: site}}
    spec:
      serviceAccountName: site
      initContainers:
        - name: wait
          image: otoflow/site
          command: [otoflow, site, check, --wait]
          env: &env
            - {name: AWS_ENDPOINT_URL, value: "http://minio:9000"}
            # Erasures are recorded here too, so that restoring the bucket cannot undo them.
            - {name: XDG_STATE_HOME, value: /var/lib/otoflow/state}
            - {name: AWS_ACCESS_KEY_ID, valueFrom: {secretKeyRef: {name: access-key-ids, key: site.id}}}
            - {name: AWS_SECRET_ACCESS_KEY, valueFrom: {secretKeyRef: {name: minio-passwords, key: site}}}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: &mounts
            - {name: kit, mountPath: /etc/otoflow/kit}
            - {name: policy, mountPath: /etc/otoflow/policy}
            - {name: ledger, mountPath: /var/lib/otoflow}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: site
          image: otoflow/site
          args: [site, --kit, /etc/otoflow/kit, --policy, /etc/otoflow/policy/policy.yaml, --ready-file, /tmp/ready]
          env: *env
          readinessProbe: {exec: {command: [test, -f, /tmp/ready]}, periodSeconds: 5, timeoutSeconds: 10}
          resources: {requests: {cpu: 200m, memory: 1Gi}, limits: {memory: 8Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: *mounts
      volumes:
        - {name: kit, secret: {secretName: kit, defaultMode: 0440}}
        - {name: policy, configMap: {name: policy}}
        - {name: ledger, persistentVolumeClaim: {claimName: ledger}}
        - {name: tmp, emptyDir: {}}
