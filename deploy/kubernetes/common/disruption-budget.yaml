# The ingress queue needs a majority of the nodes. Leave this out if the pods have a budget already:
# Kubernetes cannot evict a pod that has two.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rabbitmq
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: rabbitmq
