# One-hour credentials from STS, and two clients that follow them, each on a bucket of its own.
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
    # AWS also needs roleArn, and its region.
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
    image: rclone/rclone:1.71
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
      # Writes go to a cache on the node, and are uploaded a second after their file is closed.
      - --vfs-cache-mode=writes
      - --vfs-write-back=1s
      - --vfs-cache-max-size=10G
      # How long another node's changes may stay unseen.
      - --dir-cache-time=5s
    secretName: rotated-keys
    # Its AWS SDK asks for the current keys.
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
    command:
      - s3fs
      - reports
      - $(MOUNT_POINT)
      - -f
      - -oallow_other,umask=0
      - -ourl=https://s3.example,use_path_request_style
      # How long another node's changes may stay unseen.
      - -ostat_cache_expire=1
      # It keeps open files in its container, and leaves this many megabytes of the disk free.
      - -oensure_diskfree=1024
    secretName: rotated-keys
    # It reads its keys once, so a new one takes over when no file is open for writing.
    credentials: Swap
    flushPeriodSeconds: 0
