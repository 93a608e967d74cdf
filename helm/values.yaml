image:
  # Build it from stream/Dockerfile and push it to your registry.
  repository: ""
  # By default the chart's appVersion, with -cuda if gpu.enabled.
  tag: ""
  pullSecrets: []

replicas: 2

# Give exactly one of existingClaim, image and url.
bundle:
  # A volume. Point `path` at a link, and move the link to change bundles without a restart.
  existingClaim: ""
  # An image with the bundle's files at `path`. Needs Kubernetes' image volumes.
  image: ""
  path: ""
  # The bundle's folder on a web server, and the id that it must have.
  url: ""
  id: ""

kafka:
  brokers: ""
  inputTopic: ""
  outputTopic: ""
  # By default foldstream-OUTPUT_TOPIC.
  group: ""
  # Of the topics that are created, and so the most workers that can be busy.
  partitions: 8
  keyedByUser: false
  securityProtocol: PLAINTEXT
  sasl:
    mechanism: SCRAM-SHA-512
    # A Secret with the keys username and password.
    existingSecret: ""
  tls:
    # A Secret with ca.crt. Without it, the image's authorities are trusted.
    caSecret: ""
    # A Secret with tls.crt and tls.key, for mutual TLS.
    clientSecret: ""

schemaRegistry:
  url: ""
  # A Secret whose key auth holds USER:PASSWORD.
  existingSecret: ""

# Any other options of `foldstream serve`, such as labels-topic or expire-days.
options: {}
# Seconds without progress before a worker exits. The grace period follows from it.
stallTimeout: 120

gpu:
  enabled: false

resources:
  requests: {cpu: "2", memory: 1Gi}
  limits: {cpu: "2", memory: 2Gi}

state:
  size: 5Gi
  storageClass: ""

nodeSelector: {}
tolerations: []
affinity: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # For the operator's selectors.
  labels: {}

# Needs KEDA.
autoscaling:
  enabled: false
  minReplicas: 1
  # Capped at kafka.partitions.
  maxReplicas: 8
  lagPerReplica: 5000
