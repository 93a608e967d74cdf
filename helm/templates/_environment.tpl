{{- define "foldstream.environment" -}}
{{- $kafka := .Values.kafka -}}
{{- $options := dict
  "brokers" $kafka.brokers
  "input-topic" $kafka.inputTopic
  "output-topic" $kafka.outputTopic
  "group" (include "foldstream.group" .)
  "partitions" $kafka.partitions
  "keyed-by-user" $kafka.keyedByUser
  "security-protocol" $kafka.securityProtocol
  "sasl-mechanism" $kafka.sasl.mechanism
  "stall-timeout" .Values.stallTimeout
  "device" (ternary "cuda" "cpu" .Values.gpu.enabled)
  "state-dir" "/state"
  "http" "0.0.0.0:8066"
  "log-format" "json" -}}
{{- if $kafka.tls.caSecret }}{{ $_ := set $options "ssl-ca" "/kafka-ca/ca.crt" }}{{ end -}}
{{- if $kafka.tls.clientSecret }}
  {{- $_ := merge $options (dict "ssl-cert" "/kafka-client/tls.crt" "ssl-key" "/kafka-client/tls.key") }}
{{- end -}}
{{- with .Values.schemaRegistry.url }}{{ $_ := set $options "schema-registry" . }}{{ end -}}
{{- range $name, $value := mergeOverwrite $options .Values.options }}
- name: FOLDSTREAM_{{ $name | upper | replace "-" "_" }}
  value: {{ $value | quote }}
{{- end }}
{{- if hasPrefix "SASL" $kafka.securityProtocol }}
{{- range list "username" "password" }}
- name: FOLDSTREAM_SASL_{{ upper . }}
  valueFrom:
    secretKeyRef:
      name: {{ required "SASL needs kafka.sasl.existingSecret" $kafka.sasl.existingSecret }}
      key: {{ . }}
{{- end }}
{{- end }}
{{- with .Values.schemaRegistry.existingSecret }}
- name: FOLDSTREAM_SCHEMA_REGISTRY_AUTH
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: auth}
{{- end }}
{{- end -}}
