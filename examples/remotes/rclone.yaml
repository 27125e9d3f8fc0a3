# An S3 bucket through rclone, with a directory for each claim.
apiVersion: v1
kind: Secret
metadata:
  name: datasets-keys
  namespace: mountwright
stringData:
  AWS_ACCESS_KEY_ID: YOUR-ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: YOUR-SECRET-KEY
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: datasets
spec:
  allowedNamespaces: {}
  fuse:
    image: docker.io/rclone/rclone:1.71
    openFiles: Keep
    command:
      - rclone
      - mount
      - ":s3:datasets"
      - $(MOUNT_POINT)
      - --s3-provider=Minio
      - --s3-endpoint=https://s3.example
      - --s3-env-auth
      - --allow-other
      - --umask=0
      # Writes go to a cache on the node. A file is uploaded one second after it is closed.
      - --vfs-cache-mode=writes
      - --vfs-write-back=1s
      - --vfs-cache-max-size=10G
      # Changes that another node makes can take this long to become visible.
      - --dir-cache-time=5s
    secretName: datasets-keys
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: datasets
provisioner: csi.mountwright.dev
parameters: {filesystem: datasets, directory: PerClaim}
