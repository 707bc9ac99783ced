# The namespace, the ledger's volume and its replica's. They are not in the site's base, so that
# `kubectl delete -k` on a bundle leaves them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, ledger.yaml, ../../object-store/volume]
components: [../../common]
