rule_files: [../helm/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: each alert fires for the job that has its problem, and not for the healthy one
    interval: 1m
    input_series:
      - {series: 'foldstream_bundle_info{job="well",instance="a"}', values: 1x90}
      - {series: 'process_start_time_seconds{job="well",instance="a"}', values: 5x90}
      - {series: 'foldstream_lag{job="well"}', values: 40x90}
      - {series: 'foldstream_events_total{job="well",outcome="prediction"}', values: 0+6000x90}
      - {series: 'foldstream_events_total{job="well",outcome="dead_letter"}', values: 0+6x90}
      - {series: 'foldstream_lost_offsets_total{job="well"}', values: 0x90}
      - {series: 'foldstream_drift{job="well",kind="class",name="mood"}', values: 0.05x90}
      - {series: 'foldstream_bundle_rejected{job="well"}', values: 0x90}
      - {series: 'foldstream_lag{job="idle"}', values: 0x90}
      - {series: 'foldstream_events_total{job="idle",outcome="prediction"}', values: 9x90}
      - {series: 'process_start_time_seconds{job="another program",instance="a"}', values: 0+60x90}

      - {series: 'foldstream_bundle_info{job="down",instance="a"}', values: 1x30 stale}
      - {series: 'foldstream_lag{job="stalled"}', values: 7x90}
      - {series: 'foldstream_events_total{job="stalled",outcome="prediction"}', values: 9x90}
      - {series: 'foldstream_bundle_info{job="restarting",instance="a"}', values: 1x90}
      - {series: 'process_start_time_seconds{job="restarting",instance="a"}', values: 0+60x90}
      - {series: 'foldstream_lag{job="behind"}', values: 50000x90}
      - {series: 'foldstream_events_total{job="behind",outcome="prediction"}', values: 0+6000x90}
      - {series: 'foldstream_events_total{job="spoilt",outcome="prediction"}', values: 0+6000x90}
      - {series: 'foldstream_events_total{job="spoilt",outcome="dead_letter"}', values: 0+600x90}
      - {series: 'foldstream_lost_offsets_total{job="late"}', values: 7x90}
      - {series: 'foldstream_drift{job="moved",kind="class",name="mood"}', values: 0.4x90}
      - {series: 'foldstream_bundle_rejected{job="broken"}', values: 1x90}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FoldstreamDown",job="down"}', value: 1}
          - {labels: '{alertname="FoldstreamStalled",job="stalled"}', value: 1}
          - {labels: '{alertname="FoldstreamRestarting",job="restarting"}', value: 1}
          - {labels: '{alertname="FoldstreamLagging",job="behind"}', value: 1}
          - {labels: '{alertname="FoldstreamDeadLetters",job="spoilt"}', value: 1}
          - {labels: '{alertname="FoldstreamOffsetsLost",job="late"}', value: 1}
          - {labels: '{alertname="FoldstreamDrift",job="moved"}', value: 1}
          - {labels: '{alertname="FoldstreamBundleRejected",job="broken"}', value: 1}
      - expr: ALERTS{alertname="FoldstreamOffsetsLost"}
        eval_time: 80m
        exp_samples: []
