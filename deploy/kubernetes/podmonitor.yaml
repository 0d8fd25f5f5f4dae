# For the Prometheus Operator, with either sidecar form. Add any labels that your Prometheus selects by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: holdover
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rabbitmq
  podMetricsEndpoints:
    - port: holdover-http
      interval: 15s
      relabelings:
        # A pod's name outlasts its address.
        - sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
