# What every base shares: the release's image tags, and Pod Security "restricted".
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: otoflow/object-store, newTag: 0.3.0}
  - {name: otoflow/mlflow, newTag: 0.3.0}
  - {name: otoflow/server, newTag: 0.3.0}
  - {name: otoflow/site, newTag: 0.3.0}
patches:
  - target: {kind: Namespace}
    patch: |
      kind: Namespace
      metadata:
        name: any
        labels:
          pod-security.kubernetes.io/enforce: restricted
          pod-security.kubernetes.io/warn: restricted
          istio-injection: disabled
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              fsGroup: 65532
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
