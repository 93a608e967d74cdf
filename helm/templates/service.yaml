apiVersion: v1
kind: Service
metadata:
  name: {{ include "foldstream.name" . }}
  labels: {{- include "foldstream.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A recovering worker has metrics too.
  publishNotReadyAddresses: true
  selector: {{- include "foldstream.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 8066, targetPort: http}
