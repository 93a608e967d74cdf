{{/* Short enough for a StatefulSet's revision label. It is also the Prometheus job. */}}
{{- define "foldstream.name" -}}
{{- ternary .Release.Name (printf "%s-foldstream" .Release.Name) (contains "foldstream" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "foldstream.labels" -}}
app.kubernetes.io/name: foldstream
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "foldstream.group" -}}
{{- .Values.kafka.group | default (printf "foldstream-%s" .Values.kafka.outputTopic) -}}
{{- end -}}

{{- define "foldstream.container" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s%s" .Chart.AppVersion (ternary "-cuda" "" .Values.gpu.enabled)) }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}
