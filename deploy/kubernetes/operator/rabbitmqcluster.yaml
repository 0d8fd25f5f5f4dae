# A cluster of the RabbitMQ Cluster Operator, with Holdover beside each node.
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: rabbitmq
spec:
  replicas: 3
  image: rabbitmq:4.2-management
  persistence:
    storage: 10Gi
  override:
    statefulSet:
      spec:
        template:
          spec:
            containers:
              # This must stay first: the operator takes container zero for the broker.
              - name: rabbitmq
              # A pod is unready while any container is unready or down, and that would take the broker out of
              # service. So this one has no probes, and holdover-supervise keeps it up when Holdover exits.
              - name: holdover
                image: holdover
                command: [holdover-supervise]
                args: [run]
                env:
                  - { name: HOLDOVER_AMQP_URL, value: "amqp://holdover@localhost:5672" }
                  - { name: HOLDOVER_AMQP_PASSWORD_FILE, value: /etc/holdover/password }
                  - { name: HOLDOVER_TOKEN_FILE, value: /etc/holdover/token }
                  - { name: HOLDOVER_DELAYED_EXCHANGE, value: "delayed:topic" }
                ports:
                  - { name: holdover-amqp, containerPort: 5673 }
                  - { name: holdover-http, containerPort: 9673 }
                volumeMounts:
                  - { name: holdover-data, mountPath: /var/lib/holdover }
                  - { name: holdover-secret, mountPath: /etc/holdover, readOnly: true }
                resources:
                  requests: { cpu: 100m, memory: 128Mi }
                  limits: { memory: 1Gi }
                securityContext:
                  runAsNonRoot: true
                  readOnlyRootFilesystem: true
                  allowPrivilegeEscalation: false
                  capabilities: { drop: [ALL] }
                  seccompProfile: { type: RuntimeDefault }
            volumes:
              # Optional, so that the broker starts without it.
              - name: holdover-secret
                secret: { secretName: holdover, optional: true }
        # This replaces the operator's list, so the broker's own claim is stated again.
        volumeClaimTemplates:
          - metadata:
              name: persistence
            spec:
              accessModes: [ReadWriteOnce]
              resources:
                requests: { storage: 10Gi }
          - metadata:
              name: holdover-data
            spec:
              accessModes: [ReadWriteOnce]
              resources:
                requests: { storage: 10Gi }
