rule_files: [../../../manifests/monitoring/rules/serving.yaml]
tests:
  - name: an endpoint that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="otoflow", instance="a:8080"}', values: 1 1 0x9}
    alert_rule_test:
      - {eval_time: 3m, alertname: OtoflowEndpointDown, exp_alerts: []}
      - eval_time: 5m
        alertname: OtoflowEndpointDown
        exp_alerts:
          - exp_labels: {severity: critical, job: otoflow, instance: "a:8080"}
            exp_annotations:
              summary: "An otoflow endpoint does not answer"
              description: Prometheus has had no metrics from a:8080 for two minutes.
              runbook_url: docs/runbook.md#otoflowendpointdown

  - name: no alert before the first champion, and one when its pods are never created
    interval: 1m
    input_series:
      - {series: 'up{job="grafana"}', values: 1x9}
      - {series: 'kube_deployment_spec_replicas{namespace="otoflow-serving", deployment="deployer"}', values: 1x9}
      - series: 'kube_deployment_spec_replicas{namespace="otoflow-serving", deployment="otoflow-predictor"}'
        values: _x6 1x3
    alert_rule_test:
      - {eval_time: 5m, alertname: OtoflowEndpointDown, exp_alerts: []}
      - eval_time: 9m
        alertname: OtoflowEndpointDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "An otoflow endpoint does not answer"
              description: Prometheus has had no metrics from any endpoint for two minutes.
              runbook_url: docs/runbook.md#otoflowendpointdown

  - name: every endpoint has disappeared
    interval: 1m
    input_series:
      - {series: 'up{job="otoflow-serving/otoflow", instance="a:8080"}', values: 1x3 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: OtoflowEndpointDown, exp_alerts: []}
      - eval_time: 9m
        alertname: OtoflowEndpointDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "An otoflow endpoint does not answer"
              description: Prometheus has had no metrics from any endpoint for two minutes.
              runbook_url: docs/runbook.md#otoflowendpointdown

  - name: the endpoint's errors alert, and callers' mistakes do not
    interval: 1m
    input_series:
      - {series: 'otoflow_errors_total{kind="bad_image"}', values: 0+100x60}
      - {series: 'otoflow_errors_total{kind="internal"}', values: 0x40 3x20}
      - {series: 'otoflow_errors_total{kind="model_load"}', values: 0x40 1x20}
      - {series: 'otoflow_errors_total{kind="overloaded"}', values: 0x30 0+10x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: OtoflowInternalErrors, exp_alerts: []}
      - {eval_time: 30m, alertname: OtoflowOverloaded, exp_alerts: []}
      - {eval_time: 30m, alertname: OtoflowModelLoadFailed, exp_alerts: []}
      - eval_time: 45m
        alertname: OtoflowInternalErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The endpoint is failing requests"
              description: 3 requests failed in ten minutes through no fault of the caller.
              runbook_url: docs/runbook.md#otoflowinternalerrors
      - eval_time: 45m
        alertname: OtoflowOverloaded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The endpoint is turning requests away"
              description: 50 requests got a 503 in five minutes.
              runbook_url: docs/runbook.md#otoflowoverloaded
      - eval_time: 45m
        alertname: OtoflowModelLoadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A new model could not be loaded"
              description: The endpoint refused a version, and still serves the one before it.
              runbook_url: docs/runbook.md#otoflowmodelloadfailed

  - name: a queue that grows long
    interval: 1m
    input_series:
      - {series: 'otoflow_stage_seconds_bucket{stage="queue", le="1"}', values: 0+10x20 200x30}
      - {series: 'otoflow_stage_seconds_bucket{stage="queue", le="5"}', values: 0+10x50}
      - {series: 'otoflow_stage_seconds_bucket{stage="queue", le="+Inf"}', values: 0+10x50}
    alert_rule_test:
      - {eval_time: 20m, alertname: OtoflowSlowAnswers, exp_alerts: []}
      - eval_time: 45m
        alertname: OtoflowSlowAnswers
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Images wait for a free core"
              description: One image in twenty waits more than 4.8 s before work on it starts.
              runbook_url: docs/runbook.md#otoflowslowanswers

  - name: a store that stays away
    interval: 1m
    input_series:
      - {series: 'otoflow_drift_baselines_readable', values: 1x30}
      - {series: 'otoflow_federation_status_readable', values: 1 0x29}
    alert_rule_test:
      - {eval_time: 5m, alertname: OtoflowStoreUnreadable, exp_alerts: []}
      - eval_time: 15m
        alertname: OtoflowStoreUnreadable
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The endpoint cannot read its monitoring files"
              description: Drift, baselines, privacy budgets or round progress may be missing or out of date.
              runbook_url: docs/runbook.md#otoflowstoreunreadable
