{{/* Short enough for a suffix, and for the label that a StatefulSet makes of its name. */}}
{{- define "holdover.name" -}}
{{- ternary .Release.Name (printf "%s-holdover" .Release.Name) (contains "holdover" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "holdover.selector" -}}
app.kubernetes.io/name: holdover
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "holdover.labels" -}}
{{ include "holdover.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "holdover.metadata" -}}
name: {{ include "holdover.name" . }}
labels: {{- include "holdover.labels" . | nindent 2 }}
{{- end }}

{{- define "holdover.amqpPort" -}}
{{ ternary 5672 5671 (empty .Values.proxy.tlsSecret) }}
{{- end }}

{{/* What the sidecar's pod and the test's pod have in common. */}}
{{- define "holdover.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "holdover.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}

{{/* Variables and not arguments, so that a command run by `kubectl exec` has the same settings. */}}
{{- define "holdover.env" -}}
{{- range .Values.broker.urls }}
  {{- /* Checked here, because the schema's error would print the password. */}}
  {{- if not (regexMatch "^amqps?://[^:@/,]+@[^@,]+$" .) }}
    {{- fail "each of broker.urls must look like amqp[s]://USER@HOST[:PORT][/VHOST]; the password belongs in existingSecret" }}
  {{- end }}
{{- end -}}
- { name: HOLDOVER_CONFIG, value: /etc/holdover/holdover.toml }
- { name: HOLDOVER_AMQP_URL, value: {{ join "," .Values.broker.urls | quote }} }
- { name: HOLDOVER_AMQP_PASSWORD_FILE, value: /etc/holdover/password }
- { name: HOLDOVER_TOKEN_FILE, value: /etc/holdover/token }
{{- if .Values.broker.caSecret }}
- { name: HOLDOVER_AMQP_CA_FILE, value: /etc/holdover/broker-ca.crt }
{{- end }}
{{- if .Values.broker.clientCertSecret }}
- { name: HOLDOVER_AMQP_CERT_FILE, value: /etc/holdover/client.crt }
- { name: HOLDOVER_AMQP_KEY_FILE, value: /etc/holdover/client.key }
{{- end }}
{{- if not .Values.proxy.enabled }}
- { name: HOLDOVER_PROXY_LISTEN, value: "off" }
{{- else if .Values.proxy.tlsSecret }}
- { name: HOLDOVER_PROXY_CERT_FILE, value: /etc/holdover/proxy.crt }
- { name: HOLDOVER_PROXY_KEY_FILE, value: /etc/holdover/proxy.key }
{{- end }}
{{- if .Values.postgres.urlSecret }}
- { name: HOLDOVER_POSTGRES_URL_FILE, value: /etc/holdover/postgres-url }
{{- end }}
{{- if .Values.postgres.caSecret }}
- { name: HOLDOVER_POSTGRES_CA_FILE, value: /etc/holdover/postgres-ca.crt }
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The volume behind /etc/holdover. */}}
{{- define "holdover.settings" -}}
name: settings
projected:
  sources:
    - configMap:
        name: {{ include "holdover.name" . }}
    - secret:
        name: {{ quote .Values.existingSecret }}
        items: [{ key: password, path: password }, { key: token, path: token }]
    {{- with .Values.broker.caSecret }}
    - secret:
        name: {{ quote . }}
        items: [{ key: ca.crt, path: broker-ca.crt }]
    {{- end }}
    {{- with .Values.broker.clientCertSecret }}
    - secret:
        name: {{ quote . }}
        items: [{ key: tls.crt, path: client.crt }, { key: tls.key, path: client.key }]
    {{- end }}
    {{- with .Values.postgres.urlSecret }}
    - secret:
        name: {{ quote . }}
        items: [{ key: url, path: postgres-url }]
    {{- end }}
    {{- with .Values.postgres.caSecret }}
    - secret:
        name: {{ quote . }}
        items: [{ key: ca.crt, path: postgres-ca.crt }]
    {{- end }}
    {{- with .Values.proxy.tlsSecret }}
    - secret:
        name: {{ quote . }}
        items: [{ key: tls.crt, path: proxy.crt }, { key: tls.key, path: proxy.key }]
    {{- end }}
{{- end }}

{{/* A list in the file, since a variable cannot hold a name with a comma. JSON's lists are TOML's too. */}}
{{- define "holdover.config" -}}
{{- with .Values.delayedExchanges -}}
delayed_exchange = {{ toJson . }}
{{ end -}}
{{ .Values.config }}
{{- end }}
