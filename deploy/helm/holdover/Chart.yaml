apiVersion: v2
name: holdover
description: Delayed messages for any RabbitMQ, managed ones included
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [rabbitmq, amqp, delay, scheduler]
