# promtool test rules grafana/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a lasting delay alerts once for all sidecars, and a short one not at all
    interval: 1m
    input_series:
      - { series: 'holdover_oldest_overdue_seconds{instance="a",vhost="shop"}', values: 0+60x10 }
      - { series: 'holdover_oldest_overdue_seconds{instance="b",vhost="shop"}', values: 0+60x10 }
      - { series: 'holdover_oldest_overdue_seconds{instance="a",vhost="blip"}', values: 0 0 0 0 90 90 0 0 }
    alert_rule_test:
      - { alertname: HoldoverMessagesOverdue, eval_time: 3m, exp_alerts: [] }
      - alertname: HoldoverMessagesOverdue
        eval_time: 5m
        exp_alerts:
          - exp_labels: { vhost: shop, severity: critical, rulesgroup: holdover }
            exp_annotations:
              summary: A message in vhost shop is 5m 0s overdue.
              runbook: docs/runbook.md#holdovermessagesoverdue

  - name: parked messages alert once for all sidecars, until they are replayed
    interval: 1m
    input_series:
      - { series: 'holdover_parked_messages{instance="a",vhost="/",exchange="orders"}', values: 3x6 0x3 }
      - { series: 'holdover_parked_messages{instance="b",vhost="/",exchange="orders"}', values: 3x6 0x3 }
      - { series: 'holdover_parked_messages{instance="a",vhost="/",exchange="mail"}', values: 0x10 }
    alert_rule_test:
      - alertname: HoldoverMessagesParked
        eval_time: 6m
        exp_alerts:
          - exp_labels: { vhost: /, exchange: orders, severity: warning, rulesgroup: holdover }
            exp_annotations:
              summary: Messages for orders in vhost / are parked, and will not be delivered.
              runbook: docs/runbook.md#holdovermessagesparked
      - { alertname: HoldoverMessagesParked, eval_time: 8m, exp_alerts: [] }

  - name: a lost broker alerts, and a restarted one does not
    interval: 1m
    input_series:
      - { series: 'holdover_broker_connected{instance="a",vhost="/"}', values: 1 0 0 0 0 }
      - { series: 'holdover_broker_connected{instance="b",vhost="/"}', values: 1 1 0 0 1 }
    alert_rule_test:
      - alertname: HoldoverBrokerLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: { instance: a, vhost: /, severity: critical, rulesgroup: holdover }
            exp_annotations:
              summary: a has no connection to vhost /, and releases nothing there.
              runbook: docs/runbook.md#holdoverbrokerlost

  - name: an absent owner alerts once, however many miss it, and a restarting one does not
    interval: 1m
    input_series:
      - { series: 'holdover_owner_absent{instance="a",vhost="shop"}', values: 1x6 }
      - { series: 'holdover_owner_absent{instance="b",vhost="shop"}', values: 1x6 }
      - { series: 'holdover_owner_absent{instance="a",vhost="mail"}', values: 0 0 0 0 1 1 1 }
    alert_rule_test:
      - alertname: HoldoverOwnerAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: { vhost: shop, severity: critical, rulesgroup: holdover }
            exp_annotations:
              summary: The sidecar that owns the keys of vhost shop is away, and nobody takes from its queues.
              runbook: docs/runbook.md#holdoverownerabsent

  - name: a queue that nobody has adopted alerts once, and one with a standby or a new consumer does not
    interval: 1m
    input_series:
      - { series: 'holdover_queue_adopted{instance="a",vhost="shop",queue="left"}', values: 0x6 }
      - { series: 'holdover_queue_adopted{instance="b",vhost="shop",queue="left"}', values: 0x6 }
      - { series: 'holdover_queue_adopted{instance="a",vhost="shop",queue="held"}', values: 1x6 }
      - { series: 'holdover_queue_adopted{instance="b",vhost="shop",queue="held"}', values: 0x6 }
      - { series: 'holdover_queue_adopted{instance="a",vhost="shop",queue="moved"}', values: 1 1 0 0 0 0 0 }
      - { series: 'holdover_queue_adopted{instance="b",vhost="shop",queue="moved"}', values: 0 0 0 0 1 1 1 }
    alert_rule_test:
      - { alertname: HoldoverQueueNotAdopted, eval_time: 3m, exp_alerts: [] }
      - alertname: HoldoverQueueNotAdopted
        eval_time: 6m
        exp_alerts:
          - exp_labels: { vhost: shop, queue: left, severity: warning, rulesgroup: holdover }
            exp_annotations:
              summary: No sidecar consumes left in vhost shop, so its messages are left to the broker.
              runbook: docs/runbook.md#holdoverqueuenotadopted

  - name: a disk alerts when it is both low and filling
    interval: 1m
    input_series:
      - { series: 'holdover_disk_free_bytes{instance="filling"}', values: 4000000000-20000000x60 }
      - { series: 'holdover_store_bytes{instance="filling"}', values: 6000000000+20000000x60 }
      - { series: 'holdover_disk_free_bytes{instance="filled-by-others"}', values: 2000000000-20000000x60 }
      - { series: 'holdover_store_bytes{instance="filled-by-others"}', values: 1000000x60 }
      - { series: 'holdover_disk_free_bytes{instance="level"}', values: 1000000000x60 }
      - { series: 'holdover_store_bytes{instance="level"}', values: 9000000000x60 }
      - { series: 'holdover_disk_free_bytes{instance="roomy"}', values: 10000000000-50000000x60 }
      - { series: 'holdover_store_bytes{instance="roomy"}', values: 0+50000000x60 }
    alert_rule_test:
      - alertname: HoldoverDiskFilling
        eval_time: 1h
        exp_alerts:
          - exp_labels: { instance: filling, severity: warning, rulesgroup: holdover }
            exp_annotations:
              summary: The disk of filling will be full within six hours.
              runbook: docs/runbook.md#holdoverdiskfilling
          - exp_labels: { instance: filled-by-others, severity: warning, rulesgroup: holdover }
            exp_annotations:
              summary: The disk of filled-by-others will be full within six hours.
              runbook: docs/runbook.md#holdoverdiskfilling

  - name: a blocked store alerts
    interval: 1m
    input_series:
      - { series: 'holdover_store_blocked{instance="a"}', values: 0 1 1 }
      - { series: 'holdover_store_blocked{instance="b"}', values: 0 0 0 }
    alert_rule_test:
      - alertname: HoldoverStoreBlocked
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical, rulesgroup: holdover }
            exp_annotations:
              summary: The store of a takes no messages, and its publishers are blocked.
              runbook: docs/runbook.md#holdoverstoreblocked

  - name: a sidecar that never came up alerts, and another job does not
    interval: 1m
    input_series:
      - { series: 'up{job="shop/holdover",instance="rabbitmq-0"}', values: 0x3 }
      - { series: 'up{job="shop/holdover",instance="rabbitmq-1"}', values: 1x3 }
      - { series: 'up{job="node",instance="other"}', values: 0x3 }
    alert_rule_test:
      - alertname: HoldoverDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: shop/holdover, instance: rabbitmq-0, severity: critical, rulesgroup: holdover }
            exp_annotations:
              summary: rabbitmq-0 does not answer, and the messages on its disk wait for it.
              runbook: docs/runbook.md#holdoverdown
