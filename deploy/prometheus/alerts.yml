# Alerts for the job "millrace". Give each cluster a job of its own.

groups:
  - name: millrace
    rules:
      - alert: MillraceNodeUnreachable
        expr: up{job="millrace"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus"
          description: "Start the node, or check the address and the login that Prometheus uses."

      - alert: MillraceNodeDown
        expr: max by (job) (millrace_nodes{state="down"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that the others cannot reach: {{ $value }}"
          description: "One more may stop writes. See `millrace cluster status`."

      - alert: MillracePartitionsWithoutLeader
        expr: max by (job) (millrace_partitions_without_leader) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Partitions that take no writes: {{ $value }}"
          description: "Start the nodes that are down. See `millrace cluster status`."

      - alert: MillraceCoordinatorWithoutLeader
        expr: max by (job) (millrace_coordinator_shards_without_leader) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Shards of the coordinator whose groups cannot commit: {{ $value }}"
          description: "Start the nodes that are down. See `millrace cluster status`."

      - alert: MillraceReplicasOutOfSync
        expr: sum by (job) (millrace_replicas_out_of_sync) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replicas that do not keep up: {{ $value }}"
          description: "The console's Partitions page shows which node has them. Check its disk and its network."

      - alert: MillraceNodeNotReady
        expr: millrace_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not caught up"
          description: "Its /readyz says why."

      - alert: MillraceWritesFail
        expr: sum by (job) (rate(millrace_failed_writes_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Writes keep failing"
          description: "The clients' errors name the cause."

      - alert: MillraceLeadersUnsteady
        expr: sum by (job) (rate(millrace_leader_changes_total[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Leaders have kept changing for a quarter of an hour"
          description: "Look for a node that comes and goes in the logs, and raise node.timeout.ms on a jittery network."

      - alert: MillraceSlowDisk
        expr: histogram_quantile(0.99, rate(millrace_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take {{ $value | humanizeDuration }}"
          description: "Check the disk, and what else uses it."

      - alert: MillraceDiskFilling
        expr: millrace_disk_free_bytes / millrace_disk_size_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk left"
          description: "Shorten retention, trim topics, or add space."

      - alert: MillraceDiskFull
        expr: millrace_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no new records"
          description: "Free some space, or delete or trim topics."

      - alert: MillraceDamageMended
        expr: sum by (job, instance) (increase(millrace_repairs_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has repaired damaged data"
          description: "Replace a disk that keeps doing this."

      - alert: MillraceDamageUnmended
        expr: millrace_damaged_files > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damaged files that it cannot repair"
          description: "Ask that node for `millrace cluster status`."

      - alert: MillraceGroupFallingBehind
        expr: max by (job, group) (millrace_group_lag_records) > 10000 and max by (job, group) (deriv(millrace_group_lag_records[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A group is {{ $value | humanize }} records behind, and falling further"
          description: "The group's page in the console says why."

      - alert: MillraceTlsFilesUnusable
        expr: millrace_tls_files_unusable == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its TLS files"
          description: "It serves the earlier ones, and would not start again. Its log says what is wrong."

      - alert: MillraceCertificateExpiring
        expr: (millrace_tls_expiry_timestamp_seconds > 0) - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}"
          description: "Renew it with `millrace tls create`, or replace the CA. See docs/security.md."

      - alert: MillraceLoginsFail
        expr: sum by (job) (rate(millrace_failed_logins_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Logins keep failing"
          description: "The nodes' logs name the addresses."
