# Each expression's value is its sample size. The endpoint has already allowed for chance, so none waits.
groups:
  - name: otoflow-drift
    rules:
      - alert: OtoflowDrift
        # The second part keeps the alert firing while the only replica restarts, and exports nothing.
        expr: |
          max by (site, signal) (otoflow_drift_sample_images and otoflow_drift_detected == 1)
          or max by (site, signal) (
            last_over_time(otoflow_drift_sample_images[10m]) and last_over_time(otoflow_drift_detected[10m]) == 1
          ) unless on () (otoflow_drift_detected or otoflow_drift_baselines_readable)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.signal }} has drifted"
          description: >-
            The {{ $labels.signal }} signal of {{ $labels.site }} has left its reference, on a sample of
            {{ printf "%.0f" $value }} images.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowdrift"

      - alert: OtoflowReviewRateHigh
        expr: |
          (sum by (site) (increase(otoflow_images_total[6h])) >= 20)
          and on (site)
          sum by (site) (increase(otoflow_reviews_total{reason!="no_finding"}[6h]))
            > 0.25 * sum by (site) (increase(otoflow_images_total[6h]))
        labels: {severity: warning, signal: review_rate}
        annotations:
          summary: "{{ $labels.site }}: many pictures cannot be judged"
          description: >-
            Over a quarter of the {{ printf "%.0f" $value }} images from {{ $labels.site }} in six hours
            were flagged for review.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowreviewratehigh"

      - alert: OtoflowAgreementLow
        expr: |
          (sum by (site) (increase(otoflow_feedback_total[7d])) >= 30)
          and on (site)
          sum by (site) (increase(otoflow_feedback_total{verdict="agreed"}[7d]))
            < 0.6 * sum by (site) (increase(otoflow_feedback_total[7d]))
        labels: {severity: warning, signal: agreement}
        annotations:
          summary: "{{ $labels.site }}: clinicians often correct the model"
          description: >-
            Clinicians at {{ $labels.site }} confirmed under 60% of the {{ printf "%.0f" $value }} answers
            they checked in a week.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowagreementlow"
