# An LVM pool and its StorageClass. A node with a blank disk gets thin volumes, and nodes that have volume
# groups already get thick volumes. See docs/lvm.md.
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata:
  name: lvm
spec:
  nodes:
    - nodeNames: [gpu-1]
      lvm:
        volumeGroups: [nvme]
        devices: [/dev/disk/by-id/nvme-1234]
        thin: {pool: thin0, overcommitPercent: 200}
    - selector:
        matchLabels: {disks: lvm}
      lvm: {volumeGroups: [vg0, vg1]}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: lvm
provisioner: csi.mountwright.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  pool: lvm
