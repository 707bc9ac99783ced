# The deployer applies this with the champion's address and an init container that downloads it, so applying
# the manifests never undoes a promotion.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: otoflow
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: hpa
  labels:
    networking.kserve.io/visibility: cluster-local
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 10
    scaleMetric: cpu
    scaleTarget: 75
    serviceAccountName: predictor
    terminationGracePeriodSeconds: 45  # The preStop pause, 25 s for requests, and 5 s to store drift.
    securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
    model:
      modelFormat: {name: otoflow}
      runtime: otoflow
      resources: {requests: {cpu: "1", memory: 512Mi}, limits: {cpu: "2", memory: 2Gi}}
