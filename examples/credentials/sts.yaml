# One-hour credentials from STS, and two clients that follow them. See docs/credentials.md.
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
  target: {secretName: datasets-keys}
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: datasets
spec:
  allowedNamespaces: {}
  fuse:
    image: rclone/rclone:1.71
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
    secretName: datasets-keys
    # Its AWS SDK asks for the current keys.
    credentials: Process
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: datasets-s3fs
spec:
  allowedNamespaces: {}
  fuse:
    image: registry.example/s3fs
    command:
      - s3fs
      - datasets
      - $(MOUNT_POINT)
      - -f
      - -oallow_other,umask=0
      - -ourl=https://s3.example,use_path_request_style
    secretName: datasets-keys
    # It reads its keys once, so a new one takes over.
    credentials: Swap
    flushPeriodSeconds: 0
