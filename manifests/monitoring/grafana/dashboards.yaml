# For /etc/grafana/provisioning/dashboards/. Mount ../dashboards at the path below.
apiVersion: 1
providers:
  - name: otoflow
    folder: otoflow
    type: file
    allowUiUpdates: false
    options:
      path: /var/lib/grafana/dashboards/otoflow
