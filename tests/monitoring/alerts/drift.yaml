rule_files: [../../../manifests/monitoring/rules/drift.yaml]
tests:
  - name: one alert for the drifted signal, from the replica that saw it, until it is accepted
    interval: 1m
    input_series:
      - {series: 'otoflow_drift_detected{site="north", signal="sharpness", instance="a"}', values: 0 0 1 1 0}
      - {series: 'otoflow_drift_sample_images{site="north", signal="sharpness", instance="a"}', values: 24x4}
      - {series: 'otoflow_drift_detected{site="north", signal="sharpness", instance="b"}', values: 0x4}
      - {series: 'otoflow_drift_sample_images{site="north", signal="sharpness", instance="b"}', values: 90x4}
      - {series: 'otoflow_drift_detected{site="north", signal="redness", instance="a"}', values: 0x4}
      - {series: 'otoflow_drift_sample_images{site="north", signal="redness", instance="a"}', values: 50x4}
    alert_rule_test:
      - {eval_time: 1m, alertname: OtoflowDrift, exp_alerts: []}
      - eval_time: 2m
        alertname: OtoflowDrift
        exp_alerts:
          - exp_labels: {severity: warning, site: north, signal: sharpness}
            exp_annotations:
              summary: "north: sharpness has drifted"
              description: The sharpness signal of north has left its reference, on a sample of 24 images.
              runbook_url: docs/runbook.md#otoflowdrift
      - {eval_time: 4m, alertname: OtoflowDrift, exp_alerts: []}

  - name: blank pictures from north, too few from south, and no findings at east
    interval: 1m
    input_series:
      - {series: 'otoflow_images_total{site="north"}', values: 0x400 40x9}
      - {series: 'otoflow_reviews_total{site="north", reason="blank"}', values: 0x400 15x9}
      - {series: 'otoflow_images_total{site="south"}', values: 0x400 8x9}
      - {series: 'otoflow_reviews_total{site="south", reason="blank"}', values: 0x400 8x9}
      - {series: 'otoflow_images_total{site="east"}', values: 0x400 40x9}
      - {series: 'otoflow_reviews_total{site="east", reason="blank"}', values: 0x400 2x9}
      - {series: 'otoflow_reviews_total{site="east", reason="no_finding"}', values: 0x400 20x9}
    alert_rule_test:
      - eval_time: 405m
        alertname: OtoflowReviewRateHigh
        exp_alerts:
          - exp_labels: {severity: warning, site: north, signal: review_rate}
            exp_annotations:
              summary: "north: many pictures cannot be judged"
              description: Over a quarter of the 40 images from north in six hours were flagged for review.
              runbook_url: docs/runbook.md#otoflowreviewratehigh

  - name: corrections at north, too few at south, and agreement at east
    interval: 1m
    input_series:
      - {series: 'otoflow_feedback_total{site="north", verdict="agreed"}', values: 0x200 10x9}
      - {series: 'otoflow_feedback_total{site="north", verdict="corrected"}', values: 0x200 30x9}
      - {series: 'otoflow_feedback_total{site="south", verdict="agreed"}', values: 0x200 0x9}
      - {series: 'otoflow_feedback_total{site="south", verdict="corrected"}', values: 0x200 8x9}
      - {series: 'otoflow_feedback_total{site="east", verdict="agreed"}', values: 0x200 35x9}
      - {series: 'otoflow_feedback_total{site="east", verdict="corrected"}', values: 0x200 5x9}
    alert_rule_test:
      - eval_time: 205m
        alertname: OtoflowAgreementLow
        exp_alerts:
          - exp_labels: {severity: warning, site: north, signal: agreement}
            exp_annotations:
              summary: "north: clinicians often correct the model"
              description: Clinicians at north confirmed under 60% of the 40 answers they checked in a week.
              runbook_url: docs/runbook.md#otoflowagreementlow

  - name: the alert outlasts the only pod, and clears when its replacement reports no drift
    interval: 1m
    input_series:
      - {series: 'otoflow_drift_detected{pod="a", site="north", signal="embedding"}', values: 1 1 stale}
      - {series: 'otoflow_drift_sample_images{pod="a", site="north", signal="embedding"}', values: 30 30 stale}
      - {series: 'otoflow_drift_baselines_readable{pod="b"}', values: _x5 1 1}
    alert_rule_test:
      - eval_time: 4m
        alertname: OtoflowDrift
        exp_alerts:
          - exp_labels: {severity: warning, site: north, signal: embedding}
            exp_annotations:
              summary: "north: embedding has drifted"
              description: The embedding signal of north has left its reference, on a sample of 30 images.
              runbook_url: docs/runbook.md#otoflowdrift
      - {eval_time: 6m, alertname: OtoflowDrift, exp_alerts: []}
