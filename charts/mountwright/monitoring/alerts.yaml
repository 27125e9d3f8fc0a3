groups:
  - name: mountwright
    rules:
      - alert: MountwrightControllerDown
        expr: >-
          absent(mountwright_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Mountwright controller leads"
          description: "New claims wait, no credential is renewed, and the other alerts are blind. Run `mountwright doctor`."
      - alert: MountwrightNodeNotReady
        expr: >-
          max by (node) (mountwright_node_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Storage on node {{ $labels.node }} does not work"
          description: "The node, its agent or one of its pools is down. Run `mountwright doctor`."
      - alert: MountwrightPoolNearlyFull
        expr: >-
          max by (node, pool) (mountwright_pool_used_bytes) >= 0.9 * max by (node, pool) (mountwright_pool_capacity_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} on node {{ $labels.node }} is nearly full"
          description: "The pool's volumes will soon be unable to grow, and new ones will not fit. `mountwright doctor` says how to make room."
      - alert: MountwrightThinDataNearlyFull
        expr: >-
          max by (node, pool) (mountwright_pool_thin_data_ratio) >= 0.7
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The thin pool of {{ $labels.pool }} on node {{ $labels.node }} is nearly full"
          description: "When the thin pool is full, writes that need new blocks wait for 60 s and then fail. Enlarge it with lvextend."
      - alert: MountwrightThinMetadataNearlyFull
        expr: >-
          max by (node, pool) (mountwright_pool_thin_metadata_ratio) >= 0.7
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The thin metadata of {{ $labels.pool }} on node {{ $labels.node }} is nearly full"
          description: "When its metadata is full, the thin pool needs repair. Enlarge it with lvextend --poolmetadatasize."
      - alert: MountwrightVolumeUnhealthy
        expr: >-
          max by (node, pool) (mountwright_volumes{state="Unhealthy"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A volume in pool {{ $labels.pool }} on node {{ $labels.node }} is missing or damaged"
          description: "A volume is missing or damaged. `mountwright status` names it."
      - alert: MountwrightVolumeNearlyFull
        expr: >-
          max by (node, persistentvolume) (mountwright_volume_used_bytes / (mountwright_volume_used_bytes + mountwright_volume_free_bytes)) >= 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.persistentvolume }} is nearly full"
          description: "Its pods' writes will soon fail. `mountwright doctor` names its claim. Delete files, or raise that claim's request."
      - alert: MountwrightVolumeNearlyOutOfInodes
        expr: >-
          max by (node, persistentvolume) (mountwright_volume_used_inodes / (mountwright_volume_used_inodes + mountwright_volume_free_inodes)) >= 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.persistentvolume }} has few inodes left"
          description: "It will soon take no more files. `mountwright doctor` names its claim. Delete files, or raise that claim's request."
      - alert: MountwrightClaimsUnhealthy
        expr: >-
          max by (reason) (mountwright_claims_unhealthy) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods feel a fault of their volumes: {{ $labels.reason }}"
          description: "Some claims have the condition VolumeUnhealthy, which has the cause and the cure. `mountwright status` lists the faults."
      - alert: MountwrightOrphans
        expr: >-
          max by (node, pool) (mountwright_pool_orphans) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} on node {{ $labels.node }} has volumes that nothing claims"
          description: "Some volumes have no PersistentVolume. List them with `mountwright orphans`, then recover or erase them."
      - alert: MountwrightRepairFailing
        expr: >-
          max by (node) (mountwright_repairs_failing) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pods on node {{ $labels.node }} have dead mounts"
          description: "Some pods have dead mounts. `mountwright status` says why their repair fails."
      - alert: MountwrightDataNotUploaded
        expr: >-
          max by (node) (mountwright_remote_unsent_files) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.node }} holds files that could not be uploaded"
          description: "Some files could not be uploaded. `mountwright doctor` says which, and where they are."
      - alert: MountwrightHandoverWaiting
        expr: >-
          max by (node) (mountwright_remote_handovers_waiting) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A new client on node {{ $labels.node }} waits, and its pods may still have old keys"
          description: "A new FUSE client cannot take over. `mountwright doctor` names the pod that keeps a file open."
      - alert: MountwrightSnapshotFailed
        expr: >-
          max by (node) (mountwright_snapshots{state="Failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A snapshot on node {{ $labels.node }} cannot be taken, or is damaged"
          description: "A snapshot has failed. `mountwright doctor` says which, and why."
      - alert: MountwrightScheduleFailing
        expr: >-
          max by (state) (mountwright_schedules{state=~"NotReady|MissedRun"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A ProtectionSchedule is in the state {{ $labels.state }}"
          description: "Some claims lack the snapshots or backups that their schedule asks for. `mountwright doctor` says which."
      - alert: MountwrightBackupFailed
        expr: >-
          max by (persistentvolume) (mountwright_backup_failed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of volume {{ $labels.persistentvolume }} has failed"
          description: "A claim's last VolumeBackup has failed. `mountwright doctor` says which, and why."
      - alert: MountwrightBackupLate
        expr: >-
          max(mountwright_schedules_backup_late) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "A claim's backups are behind their schedule"
          description: "Two runs have come due since a claim's last good backup. `mountwright doctor` says which."
      - alert: MountwrightBackupDamaged
        expr: >-
          max by (repository) (mountwright_backup_repository_state{state="Damaged"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Backup repository {{ $labels.repository }} is damaged"
          description: "A check could not read some of a repository's data back, so some backups cannot be restored."
      - alert: MountwrightBackupRepositoryFailing
        expr: >-
          max by (repository) (mountwright_backup_repository_state{state=~"NotReady|MaintenanceFailed"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Backup repository {{ $labels.repository }} cannot be listed, pruned or checked"
          description: "A repository does not work as it should. `mountwright doctor` says why."
      - alert: MountwrightMoveHeldUp
        expr: >-
          max(mountwright_moves_held_up) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A move or a restore does not get on"
          description: "A VolumeMove or a VolumeRestore is held up. `mountwright doctor` says which, and by what."
      # A credential is renewed with two fifths or more of its life left.
      - alert: MountwrightCredentialNearExpiry
        expr: >-
          max by (name) (mountwright_credential_expiry_timestamp_seconds) - time()
          < 0.2 * max by (name) (mountwright_credential_expiry_timestamp_seconds - mountwright_credential_rotation_timestamp_seconds)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Credential {{ $labels.name }} is about to expire, or has"
          description: "The credential is overdue for renewal. `mountwright status` shows the last error."
