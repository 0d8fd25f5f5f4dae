apiVersion: v1
kind: ConfigMap
metadata: {{- include "holdover.metadata" . | nindent 2 }}
data:
  holdover.toml: {{ include "holdover.config" . | quote }}
