# Prometheus alert rules. Each has a section of its name in docs/runbook.md.
groups:
  - name: holdover
    rules:
      # By the highest and not the sum, since all sidecars of a shared store report the same backlog.
      - alert: HoldoverMessagesOverdue
        expr: max by (namespace, job, vhost) (holdover_oldest_overdue_seconds) > 60
        for: 2m
        labels: { severity: critical, rulesgroup: holdover }
        annotations:
          summary: A message in vhost {{ $labels.vhost }} is {{ $value | humanizeDuration }} overdue.
          runbook: docs/runbook.md#holdovermessagesoverdue

      - alert: HoldoverMessagesParked
        expr: max by (namespace, job, vhost, exchange) (holdover_parked_messages) > 0
        for: 5m
        labels: { severity: warning, rulesgroup: holdover }
        annotations:
          summary: Messages for {{ $labels.exchange }} in vhost {{ $labels.vhost }} are parked, and will not be delivered.
          runbook: docs/runbook.md#holdovermessagesparked

      - alert: HoldoverBrokerLost
        expr: holdover_broker_connected == 0
        for: 2m
        labels: { severity: critical, rulesgroup: holdover }
        annotations:
          summary: "{{ $labels.instance }} has no connection to vhost {{ $labels.vhost }}, and releases nothing there."
          runbook: docs/runbook.md#holdoverbrokerlost

      - alert: HoldoverOwnerAbsent
        expr: max by (namespace, job, vhost) (holdover_owner_absent) > 0
        for: 5m
        labels: { severity: critical, rulesgroup: holdover }
        annotations:
          summary: The sidecar that owns the keys of vhost {{ $labels.vhost }} is away, and nobody takes from its queues.
          runbook: docs/runbook.md#holdoverownerabsent

      # By the highest, since one sidecar consumes the queue and the others stand by.
      - alert: HoldoverQueueNotAdopted
        expr: max by (namespace, job, vhost, queue) (holdover_queue_adopted) == 0
        for: 5m
        labels: { severity: warning, rulesgroup: holdover }
        annotations:
          summary: No sidecar consumes {{ $labels.queue }} in vhost {{ $labels.vhost }}, so its messages are left to the broker.
          runbook: docs/runbook.md#holdoverqueuenotadopted

      # Level and trend together, so that a burst onto a roomy disk is no alert: less is free than the store
      # takes already, or than 2 GiB, and that will be gone in six hours at the last hour's rate.
      - alert: HoldoverDiskFilling
        expr: |
          predict_linear(holdover_disk_free_bytes[1h], 6 * 3600) < 0
          and holdover_disk_free_bytes < clamp_min(holdover_store_bytes, 2 * 2^30)
        for: 15m
        labels: { severity: warning, rulesgroup: holdover }
        annotations:
          summary: The disk of {{ $labels.instance }} will be full within six hours.
          runbook: docs/runbook.md#holdoverdiskfilling

      - alert: HoldoverStoreBlocked
        expr: holdover_store_blocked == 1
        for: 1m
        labels: { severity: critical, rulesgroup: holdover }
        annotations:
          summary: The store of {{ $labels.instance }} takes no messages, and its publishers are blocked.
          runbook: docs/runbook.md#holdoverstoreblocked

      # In a broker's pod nothing else shows a sidecar that cannot start, since the pod stays ready.
      - alert: HoldoverDown
        expr: up{job=~".*holdover.*"} == 0
        for: 2m
        labels: { severity: critical, rulesgroup: holdover }
        annotations:
          summary: "{{ $labels.instance }} does not answer, and the messages on its disk wait for it."
          runbook: docs/runbook.md#holdoverdown
