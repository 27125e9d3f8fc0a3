# An NFS export, with a directory for each claim. Nodes need the kernel's NFS client, but no NFS tools.
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: nas
spec:
  allowedNamespaces: {}
  kernel:
    type: nfs4
    source: nas.example:/export
    options: [vers=4.1, hard, noresvport]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: nas
provisioner: csi.mountwright.dev
parameters: {filesystem: nas, directory: PerClaimName}
