# A namespace of its own, because whoever may write an InferenceService can read every Secret beside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: otoflow-serving
resources: [namespace.yaml, ../isolated, runtime.yaml, deployer.yaml, network.yaml]
components: [../common]
configMapGenerator:
  - {name: inferenceservice, files: [inferenceservice.yaml]}
