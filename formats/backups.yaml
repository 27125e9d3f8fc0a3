# A repository in a directory of node1, with a backup of each sort and a claim that is restored from one.
# The backup of a volume on node2 cannot start, so its job is stored too.
---
apiVersion: v1
kind: Secret
metadata: {name: stored, namespace: mountwright}
stringData: {RESTIC_PASSWORD: stored}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: repository, labels: {foreign: "yes"}}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: mountwright, name: repository}
  hostPath: {path: /srv/repository, type: DirectoryOrCreate}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node1]}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: repository, namespace: mountwright}
spec: {storageClassName: "", accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: mountwright.dev/v1alpha1
kind: BackupRepository
metadata: {name: stored}
spec: {claim: {name: repository}, secretName: stored, allowedNamespaces: {}, uploadBytesPerSecond: 20Mi}
---
apiVersion: mountwright.dev/v1alpha1
kind: ProtectionSchedule
metadata: {name: backups}
spec: {suspend: true, schedule: "@yearly", claimSelector: {}, backups: {repository: stored, keep: {last: 2}}}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeBackup
metadata: {name: ext4}
spec: {claimName: ext4, repository: stored}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeBackup
metadata: {name: raw}
spec: {claimName: raw, repository: stored}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeBackup
metadata: {name: waiting}
spec: {claimName: thin, repository: stored}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ext4.backup}
spec:
  storageClassName: files
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 16Mi}}
  dataSourceRef: {apiGroup: mountwright.dev, kind: VolumeBackup, name: ext4}
