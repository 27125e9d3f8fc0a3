# A GlusterFS volume. Build the image from Debian's package glusterfs-client.
# This example has not been run.
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: gluster
spec:
  allowedNamespaces: {}
  fuse:
    image: registry.example/glusterfs-client
    openFiles: Keep
    command:
      - glusterfs
      - --no-daemon
      - --log-file=-
      - --volfile-server=gluster.example
      - --volfile-id=gv0
      - $(MOUNT_POINT)
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: gluster
provisioner: csi.mountwright.dev
parameters: {filesystem: gluster, directory: PerClaim}
