# The store's volume, which a site applies apart from its workloads.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [claim.yaml]
