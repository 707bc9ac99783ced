apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: otoflow
resources: [namespace.yaml, ../isolated, ../object-store, ../object-store/volume, postgres.yaml, mlflow.yaml, flare.yaml, network.yaml]
components: [../common]
configMapGenerator:
  - {name: minio-accounts, files: [accounts.yaml]}
  - {name: mlflow-auth, files: [auth.ini]}
