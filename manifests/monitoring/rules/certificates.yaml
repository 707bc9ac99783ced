# The dates are recorded by the rule that `otoflow cluster init` and `otoflow site` write as they issue kits.
groups:
  - name: otoflow-certificates
    rules:
      - alert: OtoflowCertificateExpiring
        expr: (otoflow_certificate_expiry_timestamp_seconds - time()) / 86400 < 30
        labels: {severity: warning}
        annotations:
          summary: "The federation certificate of {{ $labels.member }} must be renewed"
          description: >-
            The certificate of {{ $labels.member }} has {{ $value | printf "%.0f" }} days left.
          runbook_url: "{{ $externalLabels.otoflow_source }}docs/runbook.md#otoflowcertificateexpiring"
