# A whole S3 bucket through s3fs. Build the image from Debian's package s3fs.
apiVersion: v1
kind: Secret
metadata:
  name: archive-keys
  namespace: mountwright
stringData:
  passwd: YOUR-ACCESS-KEY:YOUR-SECRET-KEY
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: archive
spec:
  allowedNamespaces: {}
  fuse:
    image: registry.example/s3fs
    openFiles: Keep
    command:
      - s3fs
      - archive
      - $(MOUNT_POINT)
      - -f
      - -oallow_other,umask=0
      - -opasswd_file=/.mountwright/secret/passwd
      - -ourl=https://s3.example,use_path_request_style
      # Without this, s3fs does not say why it fails.
      - -odbglevel=err
      # Changes that another node makes can take this long to become visible.
      - -ostat_cache_expire=1
      # s3fs keeps copies of open files in its container. It leaves this many megabytes of the disk free.
      - -oensure_diskfree=1024
    secretName: archive-keys
    # s3fs uploads a file before `close` returns, so it needs no extra time after its last pod.
    flushPeriodSeconds: 0
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: archive
provisioner: csi.mountwright.dev
parameters: {filesystem: archive}
