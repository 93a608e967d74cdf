{{- $bundle := .Values.bundle }}
{{- if ne (len (compact (list $bundle.existingClaim $bundle.image $bundle.url))) 1 }}
{{- fail "Give exactly one of bundle.existingClaim, bundle.image and bundle.url" }}
{{- end }}
{{- $secrets := dict "kafka-ca" .Values.kafka.tls.caSecret "kafka-client" .Values.kafka.tls.clientSecret }}
{{- $resources := deepCopy .Values.resources }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "foldstream.name" . }}
  labels: {{- include "foldstream.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "foldstream.name" . }}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # Together, so that the first worker does not recover every partition only to hand most of them on.
  podManagementPolicy: Parallel
  # The volumes are copies of the changelog, and one left behind would keep erased users' rows.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  selector:
    matchLabels: {{- include "foldstream.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "foldstream.labels" . | nindent 8 }}
    spec:
      # By then the worker has committed its last batch, or has given up by itself.
      terminationGracePeriodSeconds: {{ add .Values.stallTimeout 10 }}
      automountServiceAccountToken: false
      # Links to a service named foldstream would be FOLDSTREAM_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- if $bundle.url }}
      initContainers:
        - name: fetch
          {{- include "foldstream.container" . | nindent 10 }}
          command: [foldstream, fetch, {{ quote $bundle.url }}, --out=/bundle/fetched, "--id={{ required "bundle.url needs bundle.id" $bundle.id }}"]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: bundle, mountPath: /bundle}
      {{- end }}
      containers:
        - name: worker
          {{- include "foldstream.container" . | nindent 10 }}
          command: [foldstream, serve, {{ printf "/bundle/%s" (empty $bundle.url | ternary $bundle.path "fetched") | clean | quote }}]
          env: {{- include "foldstream.environment" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8066}
          # A recovery that advances is healthy however long it takes, and only readiness waits for it.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: bundle, mountPath: /bundle, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}{{ if $secret }}
            - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: bundle
          {{- if $bundle.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote $bundle.existingClaim }}, readOnly: true}
          {{- else if $bundle.image }}
          image: {reference: {{ quote $bundle.image }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}{{ end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.state.size }}}
