# One hospital. `otoflow site add` gives it a namespace, a kit, a policy and passwords.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../isolated, ../object-store, site.yaml, network.yaml]
components: [../common]
configMapGenerator:
  - {name: minio-accounts, files: [accounts.yaml]}
