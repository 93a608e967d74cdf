{{- if .Values.autoscaling.enabled }}
{{- $name := include "foldstream.name" . }}
{{- $kafka := .Values.kafka }}
{{- $sasl := hasPrefix "SASL" $kafka.securityProtocol }}
{{- $secrets := list }}
{{- if $sasl }}{{ range list "username" "password" }}
{{- $secrets = append $secrets (dict "parameter" . "name" $kafka.sasl.existingSecret "key" .) }}
{{- end }}{{ end }}
{{- with $kafka.tls.caSecret }}{{ $secrets = append $secrets (dict "parameter" "ca" "name" . "key" "ca.crt") }}{{ end }}
{{- with $kafka.tls.clientSecret }}
{{- $secrets = concat $secrets (list (dict "parameter" "cert" "name" . "key" "tls.crt") (dict "parameter" "key" "name" . "key" "tls.key")) }}
{{- end }}
{{- $most := min .Values.autoscaling.maxReplicas $kafka.partitions }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "foldstream.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ min .Values.autoscaling.minReplicas $most }}
  maxReplicaCount: {{ $most }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each change moves partitions, whose rows must then be recovered.
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    # No topic is named, so the lag is the whole group's: a backlog gathers in the routed topic.
    - type: kafka
      metadata:
        bootstrapServers: {{ quote $kafka.brokers }}
        consumerGroup: {{ include "foldstream.group" . | quote }}
        offsetResetPolicy: earliest
        lagThreshold: {{ .Values.autoscaling.lagPerReplica | int | quote }}
        # Transaction markers take offsets, so an idle partition can show a lag of one or two.
        activationLagThreshold: {{ mul 4 $kafka.partitions | quote }}
        excludePersistentLag: "true"
        tls: {{ hasSuffix "SSL" $kafka.securityProtocol | ternary "enable" "disable" }}
        {{- if $sasl }}
        sasl: {{ get (dict "PLAIN" "plaintext" "SCRAM-SHA-256" "scram_sha256" "SCRAM-SHA-512" "scram_sha512") $kafka.sasl.mechanism }}
        {{- end }}
      {{- if $secrets }}
      authenticationRef: {name: {{ $name }}}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- include "foldstream.labels" . | nindent 4 }}
spec:
  secretTargetRef: {{ toJson $secrets }}
      {{- end }}
{{- end }}
