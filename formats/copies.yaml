# What make.sh stores once the volumes of workload.yaml have their data: snapshots, a schedule, and a copy of each sort.
# Each copy has a pod that takes an hour to stop.
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: ext4}
spec: {source: {persistentVolumeClaimName: ext4}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: xfs}
spec: {source: {persistentVolumeClaimName: xfs}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: raw}
spec: {source: {persistentVolumeClaimName: raw}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: thick}
spec: {source: {persistentVolumeClaimName: thick}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: thick-raw}
spec: {source: {persistentVolumeClaimName: thick-raw}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: thin}
spec: {source: {persistentVolumeClaimName: thin}}
---
apiVersion: mountwright.dev/v1alpha1
kind: ProtectionSchedule
metadata: {name: stored}
spec: {claimSelector: {matchLabels: {app: a}}, schedule: "@yearly", snapshots: {className: mountwright, keep: {last: 1, daily: 7}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ext4.restored}
spec:
  storageClassName: files
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 16Mi}}
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: ext4}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: thin.clone}
spec:
  storageClassName: thin
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 16Mi}}
  dataSource: {kind: PersistentVolumeClaim, name: thin}
---
apiVersion: v1
kind: Pod
metadata: {name: slow-files}
spec:
  terminationGracePeriodSeconds: 3600
  containers:
    - name: main
      image: busybox:lab
      command: [sh, -c, "until [ -e /dev/shm/stop ]; do sleep 1; done"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: ext4.restored}}]
---
apiVersion: v1
kind: Pod
metadata: {name: slow-lvm}
spec:
  terminationGracePeriodSeconds: 3600
  containers:
    - name: main
      image: busybox:lab
      command: [sh, -c, "until [ -e /dev/shm/stop ]; do sleep 1; done"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: thin.clone}}]
