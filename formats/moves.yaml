# What make.sh stores last: a move and a restore that are done, and two restores whose pods do not stop.
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeMove
metadata: {name: done}
spec: {claimName: thick, storageClassName: thin, bytesPerSecond: 50Mi}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeRestore
metadata: {name: done}
spec: {claimName: raw, from: {snapshotName: raw}}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeRestore
metadata: {name: files}
spec: {claimName: ext4.restored, from: {snapshotName: ext4}, pods: Evict}
---
apiVersion: mountwright.dev/v1alpha1
kind: VolumeRestore
metadata: {name: lvm}
spec: {claimName: thin.clone, from: {snapshotName: thin}, pods: Evict}
