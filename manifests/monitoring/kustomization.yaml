apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: otoflow-serving
resources: [pod-monitor.yaml, prometheus-rule.yaml]
generatorOptions: {disableNameSuffixHash: true}
configMapGenerator:
  # Grafana's sidecar finds dashboards by this label. Without it, mount both ConfigMaps.
  - name: otoflow-dashboards
    options: {labels: {grafana_dashboard: "1"}}
    files:
      - dashboards/otoflow-drift.json
      - dashboards/otoflow-federation.json
      - dashboards/otoflow-serving.json
  - name: otoflow-grafana-provisioning
    files: [grafana/dashboards.yaml, grafana/datasource.yaml]
