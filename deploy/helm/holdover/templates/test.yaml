apiVersion: v1
kind: Pod
metadata:
  name: {{ include "holdover.name" . }}-test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "holdover.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "holdover.container" . | nindent 6 }}
      args: [stats, "--url=http://{{ include "holdover.name" . }}-pods:9673"]
      env: {{- include "holdover.env" . | nindent 8 }}
      volumeMounts:
        - { name: settings, mountPath: /etc/holdover, readOnly: true }
  volumes:
    - {{ include "holdover.settings" . | indent 6 | trim }}
