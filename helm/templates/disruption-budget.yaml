apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "foldstream.name" . }}
  labels: {{- include "foldstream.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "foldstream.labels" . | nindent 6 }}
