apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rabbitmqcluster.yaml
  - ../common
images:
  - name: holdover
    # Where you pushed the image.
    newName: registry.example/holdover
    newTag: 0.1.0
