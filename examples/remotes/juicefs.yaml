# A JuiceFS volume that has been formatted already. Every claim gets the whole volume, because JuiceFS
# cannot confine a pod to one directory. Give each tenant a JuiceFS volume of its own.
apiVersion: v1
kind: Secret
metadata:
  name: jfs-keys
  namespace: mountwright
stringData:
  META_PASSWORD: YOUR-REDIS-PASSWORD
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: jfs
spec:
  allowedNamespaces: {}
  fuse:
    image: docker.io/juicedata/mount:ce-v1.3.0
    openFiles: Keep
    # When juicefs runs as root, it sets allow_other itself.
    command:
      - juicefs
      - mount
      - redis://redis.example:6379/1
      - $(MOUNT_POINT)
      - --no-usage-report
      # A cache for reads only. Its size is in MiB.
      - --cache-dir=/cache
      - --cache-size=10240
    secretName: jfs-keys
    # The cache is a hostPath, so that it outlives the pod in which juicefs runs.
    podTemplate:
      spec:
        containers:
          - name: client
            volumeMounts:
              - {name: cache, mountPath: /cache}
        volumes:
          - name: cache
            hostPath: {path: /var/lib/mountwright/cache/jfs, type: DirectoryOrCreate}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: jfs
provisioner: csi.mountwright.dev
parameters: {filesystem: jfs}
