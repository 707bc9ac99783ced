rule_files: [../../../manifests/monitoring/rules/federation.yaml]
tests:
  - name: a budget nearly spent, one half spent, and a site without privacy
    interval: 1m
    input_series:
      - {series: 'otoflow_privacy_epsilon_spent{site="north"}', values: "7.6"}
      - {series: 'otoflow_privacy_epsilon_budget{site="north"}', values: "8"}
      - {series: 'otoflow_privacy_epsilon_spent{site="south"}', values: "4"}
      - {series: 'otoflow_privacy_epsilon_budget{site="south"}', values: "8"}
      - {series: 'otoflow_privacy_epsilon_spent{site="east"}', values: "Inf"}
      - {series: 'otoflow_privacy_epsilon_budget{site="east"}', values: "8"}
    alert_rule_test:
      - eval_time: 1m
        alertname: OtoflowPrivacyBudgetLow
        exp_alerts:
          - exp_labels: {severity: info, site: north, signal: privacy_budget}
            exp_annotations:
              summary: "north: the privacy budget is nearly spent"
              description: The earliest patients of north have spent 95% of its ε.
              runbook_url: docs/runbook.md#otoflowprivacybudgetlow

  - name: a site that stays away until the run ends
    interval: 1m
    input_series:
      - {series: 'otoflow_federation_site_absent{run="r", site="north"}', values: 1x20}
      - {series: 'otoflow_federation_site_absent{run="r", site="south"}', values: 0x20}
      - {series: 'otoflow_federation_state{run="r", state="running"}', values: 1x10 0x9}
      - {series: 'otoflow_federation_updated_timestamp_seconds{run="r"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: OtoflowSiteAbsent, exp_alerts: []}
      - eval_time: 8m
        alertname: OtoflowSiteAbsent
        exp_alerts:
          - exp_labels: {severity: warning, run: r, site: north, signal: rounds}
            exp_annotations:
              summary: "north is missing rounds"
              description: north has not answered run r for five minutes.
              runbook_url: docs/runbook.md#otoflowsiteabsent
      - {eval_time: 15m, alertname: OtoflowSiteAbsent, exp_alerts: []}

  - name: a stalled run and a failed one alert for a day, and a finished one never
    interval: 1m
    input_series:
      - {series: 'otoflow_federation_state{run="stuck", state="running"}', values: 1x1500}
      - {series: 'otoflow_federation_updated_timestamp_seconds{run="stuck"}', values: 0x1500}
      - {series: 'otoflow_federation_state{run="broken", state="failed"}', values: 1x1500}
      - {series: 'otoflow_federation_updated_timestamp_seconds{run="broken"}', values: 0x1500}
      - {series: 'otoflow_federation_round{run="broken"}', values: 4x1500}
      - {series: 'otoflow_federation_state{run="done", state="running"}', values: 0x1500}
      - {series: 'otoflow_federation_state{run="done", state="failed"}', values: 0x1500}
      - {series: 'otoflow_federation_updated_timestamp_seconds{run="done"}', values: 0x1500}
      - {series: 'otoflow_federation_round{run="done"}', values: 9x1500}
    alert_rule_test:
      - {eval_time: 20m, alertname: OtoflowRunStalled, exp_alerts: []}
      - eval_time: 40m
        alertname: OtoflowRunStalled
        exp_alerts:
          - exp_labels: {severity: warning, run: stuck}
            exp_annotations:
              summary: "A federated run has stalled"
              description: Run stuck has finished no round for 40m 0s.
              runbook_url: docs/runbook.md#otoflowrunstalled
      - eval_time: 40m
        alertname: OtoflowRunFailed
        exp_alerts:
          - exp_labels: {severity: warning, run: broken}
            exp_annotations:
              summary: "A federated run failed"
              description: Run broken stopped after round 4.
              runbook_url: docs/runbook.md#otoflowrunfailed
      - {eval_time: 1450m, alertname: OtoflowRunStalled, exp_alerts: []}
      - {eval_time: 1450m, alertname: OtoflowRunFailed, exp_alerts: []}
