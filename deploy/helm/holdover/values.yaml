image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: a Secret with the keys `password` (of Holdover's broker user) and `token` (for the admin API).
existingSecret: ""

broker:
  # Required: one URL, or one for each node, with the user and the vhost but no password.
  # For example amqps://holdover@broker.example:5671/shop
  urls: []
  # A Secret whose `ca.crt` is trusted for amqps, in place of the system's authorities.
  caSecret: ""
  # A TLS Secret with a client certificate.
  clientCertSecret: ""

# NAME or NAME:TYPE. Publishers can send to holdover.to.NAME on the broker itself.
delayedExchanges: []

# The text of a config file, for every other setting. It goes into a ConfigMap, so keep secrets out of it.
config: ""
# Further variables, in a container's form. They win over the config file.
extraEnv: []

# With a volume each, a replica that is down delays its own messages. With PostgreSQL, the others release them.
replicas: 1

postgres:
  # A Secret whose `url` names a database. The replicas then share that store, and have no volumes.
  urlSecret: ""
  # A Secret whose `ca.crt` signs the server's certificate. It makes TLS mandatory.
  caSecret: ""

persistence:
  size: 10Gi
  # Default: the cluster's.
  storageClass: ""

proxy:
  # The AMQP port, for applications written for the plugin.
  enabled: true
  # A TLS Secret. The Service then has port 5671 in place of 5672.
  tlsSecret: ""

service:
  type: ClusterIP
  annotations: {}

podMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 15s
  labels: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 999
  runAsGroup: 999
  fsGroup: 999
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
