# Three RabbitMQ nodes with no operator, and Holdover beside each.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rabbitmq
data:
  enabled_plugins: |
    [rabbitmq_management, rabbitmq_prometheus, rabbitmq_peer_discovery_k8s].
  cluster.conf: |
    cluster_formation.peer_discovery_backend = k8s
---
apiVersion: v1
kind: Service
metadata:
  name: rabbitmq-nodes
spec:
  clusterIP: None
  # Nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rabbitmq
  ports:
    - { name: epmd, port: 4369 }
    - { name: cluster-rpc, port: 25672 }
---
apiVersion: v1
kind: Service
metadata:
  name: rabbitmq
spec:
  selector:
    app.kubernetes.io/name: rabbitmq
  ports:
    - { name: amqp, port: 5672, targetPort: amqp }
    - { name: management, port: 15672, targetPort: management }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rabbitmq
spec:
  replicas: 3
  serviceName: rabbitmq-nodes
  # After a full stop, a node waits for its peers before it is ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: rabbitmq
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rabbitmq
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # Otherwise each mount makes the private files readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: rabbitmq
      containers:
        - name: rabbitmq
          image: rabbitmq:4.2-management
          env:
            - name: POD
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - { name: RABBITMQ_USE_LONGNAME, value: "true" }
            - { name: RABBITMQ_NODENAME, value: "rabbit@$(POD).rabbitmq-nodes.$(NAMESPACE)" }
            - name: RABBITMQ_DEFAULT_USER
              valueFrom:
                secretKeyRef: { name: rabbitmq-default-user, key: username }
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom:
                secretKeyRef: { name: rabbitmq-default-user, key: password }
            - name: RABBITMQ_ERLANG_COOKIE
              valueFrom:
                secretKeyRef: { name: rabbitmq-erlang-cookie, key: cookie }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: management, containerPort: 15672 }
            - { name: prometheus, containerPort: 15692 }
          readinessProbe:
            tcpSocket: { port: amqp }
          volumeMounts:
            - { name: persistence, mountPath: /var/lib/rabbitmq }
            - { name: config, mountPath: /etc/rabbitmq/enabled_plugins, subPath: enabled_plugins }
            - { name: config, mountPath: /etc/rabbitmq/conf.d/20-cluster.conf, subPath: cluster.conf }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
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
        - name: config
          configMap: { name: rabbitmq }
        # Optional, so that the broker starts without it.
        - name: holdover-secret
          secret: { secretName: holdover, optional: true }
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
