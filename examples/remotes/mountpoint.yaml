# A bucket through Mountpoint for Amazon S3, read-only. Build the image from a Mountpoint release.
# This example has not been run.
apiVersion: v1
kind: Secret
metadata:
  name: models-keys
  namespace: mountwright
stringData:
  AWS_ACCESS_KEY_ID: YOUR-ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: YOUR-SECRET-KEY
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: models
spec:
  allowedNamespaces: {}
  readOnly: true
  fuse:
    image: registry.example/mount-s3
    command: [mount-s3, models, "$(MOUNT_POINT)", --foreground, --allow-other, --read-only, --region=eu-west-1]
    secretName: models-keys
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: models
provisioner: csi.mountwright.dev
parameters: {filesystem: models}
