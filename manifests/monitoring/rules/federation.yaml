# Every replica relays the same notes from the coordinator, hence the `max`.
groups:
  - name: otoflow-federation
    rules:
      - alert: OtoflowPrivacyBudgetLow
        expr: max by (site) (otoflow_privacy_epsilon_spent / otoflow_privacy_epsilon_budget) >= 0.9 < +Inf
        labels: {severity: info, signal: privacy_budget}
        annotations:
          summary: "{{ $labels.site }}: the privacy budget is nearly spent"
          description: >-
            The earliest patients of {{ $labels.site }} have spent {{ $value | humanizePercentage }} of its
            ε.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowprivacybudgetlow"

      - alert: OtoflowSiteAbsent
        expr: |
          max by (run, site) (otoflow_federation_site_absent) == 1
          and on (run) otoflow_federation_state{state="running"} == 1
          and on (run) time() - otoflow_federation_updated_timestamp_seconds < 86400
        for: 5m
        labels: {severity: warning, signal: rounds}
        annotations:
          summary: "{{ $labels.site }} is missing rounds"
          description: >-
            {{ $labels.site }} has not answered run {{ $labels.run }} for five minutes.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowsiteabsent"

      - alert: OtoflowRunStalled
        expr: |
          max by (run) (time() - otoflow_federation_updated_timestamp_seconds) > 1800 < 86400
          and on (run) otoflow_federation_state{state="running"} == 1
        labels: {severity: warning}
        annotations:
          summary: "A federated run has stalled"
          description: >-
            Run {{ $labels.run }} has finished no round for {{ $value | humanizeDuration }}.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowrunstalled"

      - alert: OtoflowRunFailed
        expr: |
          max by (run) (otoflow_federation_round)
          and on (run) otoflow_federation_state{state="failed"} == 1
          and on (run) time() - otoflow_federation_updated_timestamp_seconds < 86400
        labels: {severity: warning}
        annotations:
          summary: "A federated run failed"
          description: >-
            Run {{ $labels.run }} stopped after round {{ $value }}.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowrunfailed"
