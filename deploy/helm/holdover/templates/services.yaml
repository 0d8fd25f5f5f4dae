{{- if .Values.proxy.enabled }}
# Only the AMQP port, so that a load balancer does not expose the admin API with it.
apiVersion: v1
kind: Service
metadata:
  {{- include "holdover.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "holdover.selector" . | nindent 4 }}
  ports:
    - name: amqp
      port: {{ include "holdover.amqpPort" . }}
      targetPort: holdover-amqp
---
{{- end }}
# One name for all replicas, the unready ones included: they hold messages too.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "holdover.name" . }}-pods
  labels: {{- include "holdover.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "holdover.selector" . | nindent 4 }}
  ports:
    - name: http
      port: 9673
      targetPort: holdover-http
