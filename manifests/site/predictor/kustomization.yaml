# A predictor inside the hospital, so that patients' images need not leave it. It needs no KServe.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [predictor.yaml]
components: [../../common]
