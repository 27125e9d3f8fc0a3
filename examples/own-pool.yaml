# A pool on a disk of its own, for the namespaces of one team, and a class for a database on it.
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata:
  name: fast
spec:
  allowedNamespaces:
    matchLabels: {team: databases}
  nodes:
    # No storage is named, so gateways have none.
    - selector:
        matchLabels: {role: gateway}
    # Kubelet does not watch this disk, so a small reserve will do.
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
