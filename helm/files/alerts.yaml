groups:
  - name: foldstream
    rules:
      - alert: FoldstreamDown
        expr: count by (job) (foldstream_bundle_info{job=~".+"} offset 15m) unless count by (job) (foldstream_bundle_info{job=~".+"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.job }} is running.
      - alert: FoldstreamStalled
        expr: sum by (job) (foldstream_lag{job=~".+"}) > 0 and sum by (job) (rate(foldstream_events_total{job=~".+"}[2m])) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Records are waiting for {{ $labels.job }}, and none is being answered.
      - alert: FoldstreamRestarting
        expr: changes(process_start_time_seconds{job=~".+"}[15m]) > 2 and on (job, instance) max_over_time(foldstream_bundle_info{job=~".+"}[15m])
        labels: {severity: critical}
        annotations:
          summary: A worker of {{ $labels.job }} keeps ending. The last line of its log says why.
      - alert: FoldstreamLagging
        expr: sum by (job) (foldstream_lag{job=~".+"}) > 120 * (sum by (job) (rate(foldstream_events_total{job=~".+"}[5m])) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backlog of {{ $labels.job }} would take over two minutes to clear.
      - alert: FoldstreamDeadLetters
        expr: sum by (job) (rate(foldstream_events_total{job=~".+",outcome="dead_letter"}[5m])) > 0.01 * sum by (job) (rate(foldstream_events_total{job=~".+"}[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the input of {{ $labels.job }} is dead-lettered.
      - alert: FoldstreamOffsetsLost
        expr: sum by (job) (max_over_time(foldstream_lost_offsets_total{job=~".+"}[5m]) - (foldstream_lost_offsets_total{job=~".+"} offset 1h or 0 * foldstream_lost_offsets_total{job=~".+"})) > 0
        labels: {severity: critical}
        annotations:
          summary: Retention deleted records before {{ $labels.job }} read them.
      - alert: FoldstreamDrift
        expr: avg by (job, kind, name) (foldstream_drift{job=~".+"}) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.job }}, {{ $labels.kind }} {{ $labels.name }} has moved away from the training data.
      - alert: FoldstreamBundleRejected
        expr: max by (job) (foldstream_bundle_rejected{job=~".+"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The new bundle of {{ $labels.job }} is not usable, and the old one is still serving.
