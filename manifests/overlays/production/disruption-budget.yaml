apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: predictor, namespace: otoflow-serving}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {serving.kserve.io/inferenceservice: otoflow}}
