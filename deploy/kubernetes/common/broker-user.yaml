# Creates or updates Holdover's user, so that the sidecar never sees the administrator's password.
# Name your own delayed exchanges in "write", and in "configure" if Holdover is to declare them.
apiVersion: batch/v1
kind: Job
metadata:
  name: holdover-broker-user
spec:
  # A Job cannot be changed. Once this one is gone, the next apply runs it anew.
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      containers:
        - name: curl
          image: curlimages/curl:8.16.0
          command: [curl]
          args:
            - --fail-with-body
            - --no-progress-meter
            - --retry=120
            - --retry-delay=5
            - --retry-all-errors
            - --variable=%ADMIN_USER
            - --variable=%ADMIN_PASSWORD
            - --variable=%PASSWORD
            - --expand-user={{ADMIN_USER}}:{{ADMIN_PASSWORD}}
            - --expand-json
            - |
              {
                "users": [{"name": "holdover", "password": "{{PASSWORD:trim:json}}", "tags": []}],
                "permissions": [{
                  "user": "holdover",
                  "vhost": "/",
                  "configure": "^holdover\\.|^delayed$",
                  "write": "^holdover\\.|^delayed$",
                  "read": "^holdover\\."
                }]
              }
            - http://rabbitmq:15672/api/definitions
          env:
            - name: ADMIN_USER
              valueFrom:
                secretKeyRef: { name: rabbitmq-default-user, key: username }
            - name: ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: { name: rabbitmq-default-user, key: password }
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: holdover, key: password }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 32Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
