groups:
  - name: otoflow-serving
    rules:
      - alert: OtoflowEndpointDown
        # There is no predictor before the first champion. So no target is a fault only if there has been
        # one, or if kube-state-metrics reports that KServe has created the predictor's Deployment.
        expr: |
          up{job=~".*otoflow.*"} == 0
          or absent(up{job=~".*otoflow.*"}) and on () (
            kube_deployment_spec_replicas{namespace="otoflow-serving", deployment="otoflow-predictor"}
            or present_over_time(up{job=~".*otoflow.*"}[7d])
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An otoflow endpoint does not answer"
          description: >-
            Prometheus has had no metrics from {{ or $labels.instance "any endpoint" }} for two minutes.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowendpointdown"

      - alert: OtoflowInternalErrors
        expr: sum(increase(otoflow_errors_total{kind="internal"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "The endpoint is failing requests"
          description: >-
            {{ printf "%.0f" $value }} requests failed in ten minutes through no fault of the caller.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowinternalerrors"

      - alert: OtoflowOverloaded
        expr: sum(increase(otoflow_errors_total{kind="overloaded"}[5m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The endpoint is turning requests away"
          description: >-
            {{ printf "%.0f" $value }} requests got a 503 in five minutes.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowoverloaded"

      - alert: OtoflowSlowAnswers
        expr: histogram_quantile(0.95, sum by (le) (rate(otoflow_stage_seconds_bucket{stage="queue"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Images wait for a free core"
          description: >-
            One image in twenty waits more than {{ printf "%.1f" $value }} s before work on it starts.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowslowanswers"

      - alert: OtoflowModelLoadFailed
        expr: sum(increase(otoflow_errors_total{kind="model_load"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A new model could not be loaded"
          description: >-
            The endpoint refused a version, and still serves the one before it.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowmodelloadfailed"

      - alert: OtoflowStoreUnreadable
        expr: |
          min(otoflow_drift_baselines_readable) == 0 or min(otoflow_federation_status_readable) == 0
          or min(otoflow_drift_windows_pooled) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The endpoint cannot read its monitoring files"
          description: >-
            Drift, baselines, privacy budgets or round progress may be missing or out of date.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowstoreunreadable"
