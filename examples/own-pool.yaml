# A StoragePool that only one team's namespaces may use, and a StorageClass for databases in that pool.
# Each node uses the first entry of `nodes` that matches it. See docs/volumes.md.
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata:
  name: fast
spec:
  allowedNamespaces:
    matchLabels: {team: databases}
  nodes:
    # This entry has neither `file` nor `lvm`, so gateway nodes get no volumes.
    - selector:
        matchLabels: {role: gateway}
    # These nodes have a separate disk. Kubelet evicts no pods when it fills up, so little space must stay free.
    - selector:
        matchLabels: {disk: nvme}
      file: {path: /mnt/nvme/mountwright, reserve: 1Gi}
    - file: {path: /var/lib/mountwright/pools/fast, limit: 200Gi}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: fast
provisioner: csi.mountwright.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: Retain
mountOptions: [noatime]
parameters:
  pool: fast
  csi.storage.k8s.io/fstype: xfs
  uid: "999"
  gid: "999"
  mode: "0700"
