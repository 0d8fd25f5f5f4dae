# Applications connect to holdover:5672 in place of rabbitmq:5672.
apiVersion: v1
kind: Service
metadata:
  name: holdover
spec:
  selector:
    app.kubernetes.io/name: rabbitmq
  ports:
    - name: amqp
      port: 5672
      targetPort: holdover-amqp
