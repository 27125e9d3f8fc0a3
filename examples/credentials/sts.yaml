# Fetches one-hour credentials from a Security Token Service (STS). Two RemoteFilesystems, each with a
# bucket of its own, switch to each new credential while they are mounted.
# See docs/credentials.md.
apiVersion: v1
kind: Secret
metadata:
  name: long-lived
  namespace: mountwright
stringData:
  AWS_ACCESS_KEY_ID: YOUR-ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: YOUR-SECRET-KEY
---
apiVersion: mountwright.dev/v1alpha1
kind: CredentialRotation
metadata:
  name: datasets
  namespace: mountwright
spec:
  source:
    # For AWS, also set roleArn and region.
    sts: {endpoint: "https://s3.example", secretRef: {name: long-lived}, duration: 1h}
  target: {secretName: rotated-keys}
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: results
spec:
  allowedNamespaces: {}
  fuse:
    image: docker.io/rclone/rclone:1.71
    openFiles: Keep
    command:
      - rclone
      - mount
      - ":s3:results"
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
    secretName: rotated-keys
    # rclone's AWS SDK asks Mountwright for the current keys, so rclone needs no restart.
    credentials: Process
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: reports
spec:
  allowedNamespaces: {}
  fuse:
    image: registry.example/s3fs
    openFiles: Keep
    command:
      - s3fs
      - reports
      - $(MOUNT_POINT)
      - -f
      - -oallow_other,umask=0
      - -ourl=https://s3.example,use_path_request_style
      # Changes that another node makes can take this long to become visible.
      - -ostat_cache_expire=1
      # s3fs keeps copies of open files in its container. It leaves this many megabytes of the disk free.
      - -oensure_diskfree=1024
    secretName: rotated-keys
    # s3fs reads its keys only once. For new keys, a new s3fs takes over, and open files go on with it.
    credentials: Swap
    flushPeriodSeconds: 0
