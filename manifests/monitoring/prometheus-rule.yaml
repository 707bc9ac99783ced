# Written from rules/ by `python -m otoflow.cluster.alerts`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: otoflow
  namespace: otoflow-serving
spec:
  groups:
  - name: otoflow-certificates
    rules:
    - alert: OtoflowCertificateExpiring
      expr: (otoflow_certificate_expiry_timestamp_seconds - time()) / 86400 < 30
      labels:
        severity: warning
      annotations:
        summary: The federation certificate of {{ $labels.member }} must be renewed
        description: The certificate of {{ $labels.member }} has {{ $value | printf "%.0f" }} days left.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowcertificateexpiring'
  - name: otoflow-drift
    rules:
    - alert: OtoflowDrift
      expr: "max by (site, signal) (otoflow_drift_sample_images and otoflow_drift_detected == 1)\nor max by (site,\
        \ signal) (\n  last_over_time(otoflow_drift_sample_images[10m]) and last_over_time(otoflow_drift_detected[10m])\
        \ == 1\n) unless on () (otoflow_drift_detected or otoflow_drift_baselines_readable)\n"
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.site }}: {{ $labels.signal }} has drifted'
        description: The {{ $labels.signal }} signal of {{ $labels.site }} has left its reference, on a sample of
          {{ printf "%.0f" $value }} images.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowdrift'
    - alert: OtoflowReviewRateHigh
      expr: "(sum by (site) (increase(otoflow_images_total[6h])) >= 20)\nand on (site)\nsum by (site) (increase(otoflow_reviews_total{reason!=\"\
        no_finding\"}[6h]))\n  > 0.25 * sum by (site) (increase(otoflow_images_total[6h]))\n"
      labels:
        severity: warning
        signal: review_rate
      annotations:
        summary: '{{ $labels.site }}: many pictures cannot be judged'
        description: Over a quarter of the {{ printf "%.0f" $value }} images from {{ $labels.site }} in six hours
          were flagged for review.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowreviewratehigh'
    - alert: OtoflowAgreementLow
      expr: "(sum by (site) (increase(otoflow_feedback_total[7d])) >= 30)\nand on (site)\nsum by (site) (increase(otoflow_feedback_total{verdict=\"\
        agreed\"}[7d]))\n  < 0.6 * sum by (site) (increase(otoflow_feedback_total[7d]))\n"
      labels:
        severity: warning
        signal: agreement
      annotations:
        summary: '{{ $labels.site }}: clinicians often correct the model'
        description: Clinicians at {{ $labels.site }} confirmed under 60% of the {{ printf "%.0f" $value }} answers
          they checked in a week.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowagreementlow'
  - name: otoflow-federation
    rules:
    - alert: OtoflowPrivacyBudgetLow
      expr: max by (site) (otoflow_privacy_epsilon_spent / otoflow_privacy_epsilon_budget) >= 0.9 < +Inf
      labels:
        severity: info
        signal: privacy_budget
      annotations:
        summary: '{{ $labels.site }}: the privacy budget is nearly spent'
        description: The earliest patients of {{ $labels.site }} have spent {{ $value | humanizePercentage }} of
          its ε.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowprivacybudgetlow'
    - alert: OtoflowSiteAbsent
      expr: 'max by (run, site) (otoflow_federation_site_absent) == 1

        and on (run) otoflow_federation_state{state="running"} == 1

        and on (run) time() - otoflow_federation_updated_timestamp_seconds < 86400

        '
      for: 5m
      labels:
        severity: warning
        signal: rounds
      annotations:
        summary: '{{ $labels.site }} is missing rounds'
        description: '{{ $labels.site }} has not answered run {{ $labels.run }} for five minutes.'
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowsiteabsent'
    - alert: OtoflowRunStalled
      expr: 'max by (run) (time() - otoflow_federation_updated_timestamp_seconds) > 1800 < 86400

        and on (run) otoflow_federation_state{state="running"} == 1

        '
      labels:
        severity: warning
      annotations:
        summary: A federated run has stalled
        description: Run {{ $labels.run }} has finished no round for {{ $value | humanizeDuration }}.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowrunstalled'
    - alert: OtoflowRunFailed
      expr: 'max by (run) (otoflow_federation_round)

        and on (run) otoflow_federation_state{state="failed"} == 1

        and on (run) time() - otoflow_federation_updated_timestamp_seconds < 86400

        '
      labels:
        severity: warning
      annotations:
        summary: A federated run failed
        description: Run {{ $labels.run }} stopped after round {{ $value }}.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowrunfailed'
  - name: otoflow-serving
    rules:
    - alert: OtoflowEndpointDown
      expr: "up{job=~\".*otoflow.*\"} == 0\nor absent(up{job=~\".*otoflow.*\"}) and on () (\n  kube_deployment_spec_replicas{namespace=\"\
        otoflow-serving\", deployment=\"otoflow-predictor\"}\n  or present_over_time(up{job=~\".*otoflow.*\"}[7d])\n\
        )\n"
      for: 2m
      labels:
        severity: critical
      annotations:
        summary: An otoflow endpoint does not answer
        description: Prometheus has had no metrics from {{ or $labels.instance "any endpoint" }} for two minutes.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowendpointdown'
    - alert: OtoflowInternalErrors
      expr: sum(increase(otoflow_errors_total{kind="internal"}[10m])) > 0
      labels:
        severity: critical
      annotations:
        summary: The endpoint is failing requests
        description: '{{ printf "%.0f" $value }} requests failed in ten minutes through no fault of the caller.'
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowinternalerrors'
    - alert: OtoflowOverloaded
      expr: sum(increase(otoflow_errors_total{kind="overloaded"}[5m])) > 10
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: The endpoint is turning requests away
        description: '{{ printf "%.0f" $value }} requests got a 503 in five minutes.'
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowoverloaded'
    - alert: OtoflowSlowAnswers
      expr: histogram_quantile(0.95, sum by (le) (rate(otoflow_stage_seconds_bucket{stage="queue"}[5m]))) > 1
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: Images wait for a free core
        description: One image in twenty waits more than {{ printf "%.1f" $value }} s before work on it starts.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowslowanswers'
    - alert: OtoflowModelLoadFailed
      expr: sum(increase(otoflow_errors_total{kind="model_load"}[30m])) > 0
      labels:
        severity: warning
      annotations:
        summary: A new model could not be loaded
        description: The endpoint refused a version, and still serves the one before it.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowmodelloadfailed'
    - alert: OtoflowStoreUnreadable
      expr: 'min(otoflow_drift_baselines_readable) == 0 or min(otoflow_federation_status_readable) == 0

        or min(otoflow_drift_windows_pooled) == 0

        '
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The endpoint cannot read its monitoring files
        description: Drift, baselines, privacy budgets or round progress may be missing or out of date.
        runbook_url: '{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowstoreunreadable'
