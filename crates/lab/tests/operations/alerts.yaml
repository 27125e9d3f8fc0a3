# Cases for `promtool test rules`. Whatever is called bad must fire its alert, and nothing called good may.
rule_files: [../../../../charts/mountwright/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'mountwright_leader', values: 1x30 0x40}
      - {series: 'mountwright_node_ready{node="bad"}', values: 0x70}
      - {series: 'mountwright_node_ready{node="good"}', values: 1x70}
      - {series: 'mountwright_pool_capacity_bytes{node="bad",pool="p"}', values: 100x70}
      - {series: 'mountwright_pool_capacity_bytes{node="good",pool="p"}', values: 100x70}
      - {series: 'mountwright_pool_used_bytes{node="bad",pool="p"}', values: 91x70}
      - {series: 'mountwright_pool_used_bytes{node="good",pool="p"}', values: 89x70}
      - {series: 'mountwright_pool_thin_data_ratio{node="bad",pool="p"}', values: 0.7x70}
      - {series: 'mountwright_pool_thin_data_ratio{node="good",pool="p"}', values: 0.69x70}
      - {series: 'mountwright_pool_thin_metadata_ratio{node="bad",pool="p"}', values: 0.7x70}
      - {series: 'mountwright_pool_thin_metadata_ratio{node="good",pool="p"}', values: 0.69x70}
      - {series: 'mountwright_volumes{node="bad",pool="p",state="Unhealthy"}', values: 1x70}
      - {series: 'mountwright_volumes{node="good",pool="p",state="Committed"}', values: 1x70}
      - {series: 'mountwright_volume_used_bytes{node="bad",persistentvolume="v"}', values: 90x70}
      - {series: 'mountwright_volume_free_bytes{node="bad",persistentvolume="v"}', values: 10x70}
      - {series: 'mountwright_volume_used_bytes{node="good",persistentvolume="v"}', values: 89x70}
      - {series: 'mountwright_volume_free_bytes{node="good",persistentvolume="v"}', values: 11x70}
      - {series: 'mountwright_volume_used_inodes{node="bad",persistentvolume="v"}', values: 90x70}
      - {series: 'mountwright_volume_free_inodes{node="bad",persistentvolume="v"}', values: 10x70}
      - {series: 'mountwright_volume_used_inodes{node="good",persistentvolume="v"}', values: 89x70}
      - {series: 'mountwright_volume_free_inodes{node="good",persistentvolume="v"}', values: 11x70}
      - {series: 'mountwright_claims_unhealthy{reason="KeyRefused"}', values: 1x70}
      - {series: 'mountwright_pool_orphans{node="bad",pool="p"}', values: 1x70}
      - {series: 'mountwright_pool_orphans{node="good",pool="p"}', values: 0x70}
      - {series: 'mountwright_repairs_failing{node="bad"}', values: 1x70}
      - {series: 'mountwright_repairs_failing{node="good"}', values: 0x70}
      - {series: 'mountwright_remote_unsent_files{node="bad"}', values: 1x70}
      - {series: 'mountwright_remote_unsent_files{node="good"}', values: 0x70}
      - {series: 'mountwright_remote_handovers_waiting{node="bad"}', values: 1x70}
      - {series: 'mountwright_remote_handovers_waiting{node="good"}', values: 0x70}
      - {series: 'mountwright_snapshots{node="bad",state="Failed"}', values: 1x70}
      - {series: 'mountwright_snapshots{node="good",state="Ready"}', values: 1x70}
      - {series: 'mountwright_schedules{state="MissedRun"}', values: 1x70}
      - {series: 'mountwright_schedules{state="Suspended"}', values: 1x70}
      - {series: 'mountwright_moves_held_up', values: 0x20 1x50}
      - {series: 'mountwright_credential_rotation_timestamp_seconds{name="bad"}', values: 0x70}
      - {series: 'mountwright_credential_rotation_timestamp_seconds{name="good"}', values: 0x70}
      - {series: 'mountwright_credential_expiry_timestamp_seconds{name="bad"}', values: 4200x70}
      - {series: 'mountwright_credential_expiry_timestamp_seconds{name="good"}', values: 5400x70}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: []}
      - {expr: 'ALERTS{alertname="MountwrightControllerDown"}', eval_time: 30m, exp_samples: []}
      - {expr: 'ALERTS{alertname="MountwrightMoveHeldUp"}', eval_time: 19m, exp_samples: []}
      - expr: count by (alertname, node, name) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="MountwrightControllerDown"}', value: 1}
          - {labels: '{alertname="MountwrightNodeNotReady", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightPoolNearlyFull", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightThinDataNearlyFull", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightThinMetadataNearlyFull", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightVolumeUnhealthy", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightVolumeNearlyFull", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightVolumeNearlyOutOfInodes", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightClaimsUnhealthy"}', value: 1}
          - {labels: '{alertname="MountwrightOrphans", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightRepairFailing", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightDataNotUploaded", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightHandoverWaiting", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightSnapshotFailed", node="bad"}', value: 1}
          - {labels: '{alertname="MountwrightScheduleFailing"}', value: 1}
          - {labels: '{alertname="MountwrightMoveHeldUp"}', value: 1}
          - {labels: '{alertname="MountwrightCredentialNearExpiry", name="bad"}', value: 1}
