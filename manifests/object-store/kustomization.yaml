# One SeaweedFS. Whoever includes it adds volume/, the ConfigMap minio-accounts, and the Secrets
# minio-passwords and access-key-ids.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
