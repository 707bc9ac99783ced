# Room for many images, two predictors at least, a GPU quota, and an address for hospitals to dial.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../small, disruption-budget.yaml]
configMapGenerator:
  - {name: inferenceservice, namespace: otoflow-serving, behavior: replace, files: [inferenceservice.yaml]}
patches:
  - path: sizes.yaml
  - target: {kind: Deployment, name: mlflow}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --workers=1}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --workers=4}
  - patch: |
      apiVersion: v1
      kind: Service
      metadata: {name: flare, namespace: otoflow}
      spec: {type: LoadBalancer}
  - patch: |
      apiVersion: kubeflow.org/v1
      kind: Profile
      metadata: {name: otoflow-pipelines}
      spec: {resourceQuotaSpec: {hard: {requests.nvidia.com/gpu: "4"}}}
