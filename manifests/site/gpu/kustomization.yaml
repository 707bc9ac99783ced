apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images: [{name: otoflow/site, newTag: 0.3.0-cuda}]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: site}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: site
                # A rescan and a training job are separate processes that share the GPU's memory.
                env: [{name: TF_FORCE_GPU_ALLOW_GROWTH, value: "true"}]
                resources: {limits: {nvidia.com/gpu: 1, memory: 16Gi}}
  - target: {kind: Deployment, name: site}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --gpu}
