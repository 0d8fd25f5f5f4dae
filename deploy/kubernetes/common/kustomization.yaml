# What both sidecar forms need. They name their pods, Service and administrator's Secret alike.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - broker-user.yaml
  - disruption-budget.yaml
  - service.yaml
