{{- $shared := .Values.postgres.urlSecret -}}
apiVersion: apps/v1
kind: {{ if $shared }}Deployment{{ else }}StatefulSet{{ end }}
metadata: {{- include "holdover.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "holdover.selector" . | nindent 6 }}
  {{- if not $shared }}
  serviceName: {{ include "holdover.name" . }}-pods
  # Each replica has messages to release, so none may wait for another to be ready.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "holdover.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "holdover.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "holdover.pod" . | nindent 6 }}
      # Longer than --shutdown-timeout.
      terminationGracePeriodSeconds: 30
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "holdover.selector" . | nindent 14 }}
      containers:
        - name: holdover
          {{- include "holdover.container" . | nindent 10 }}
          args: [run]
          env: {{- include "holdover.env" . | nindent 12 }}
          ports:
            - { name: holdover-http, containerPort: 9673 }
            {{- if .Values.proxy.enabled }}
            - { name: holdover-amqp, containerPort: 5673 }
            {{- end }}
          # Only readiness depends on the broker: a restart would not bring that back.
          startupProbe:
            httpGet: { path: /healthz, port: holdover-http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: holdover-http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: holdover-http }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - { name: data, mountPath: /var/lib/holdover }
            - { name: settings, mountPath: /etc/holdover, readOnly: true }
      volumes:
        - {{ include "holdover.settings" . | indent 10 | trim }}
        {{- if $shared }}
        - name: data
          emptyDir: {}
        {{- end }}
