# A trial or a small consortium: it fits one node with two cores and no GPU, and opens nothing to the outside.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../platform, ../../serving, ../../monitoring, ../../pipelines]
