{{- $name := include "foldstream.name" . }}
{{- $labels := merge (include "foldstream.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "foldstream.labels" . | nindent 6 }}
  endpoints:
    - {port: http, interval: 15s}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=~\".+\"" (printf "job=%q,namespace=%q" $name .Release.Namespace) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  foldstream.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
