rule_files: [../../../manifests/monitoring/rules/certificates.yaml]
tests:
  - name: certificates with 29 and 31 days left
    interval: 1m
    input_series:
      - {series: 'otoflow_certificate_expiry_timestamp_seconds{member="site north"}', values: "2505600"}
      - {series: 'otoflow_certificate_expiry_timestamp_seconds{member="site south"}', values: "2678400"}
    alert_rule_test:
      - eval_time: 1m
        alertname: OtoflowCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, member: site north}
            exp_annotations:
              summary: The federation certificate of site north must be renewed
              description: The certificate of site north has 29 days left.
              runbook_url: docs/runbook.md#otoflowcertificateexpiring
