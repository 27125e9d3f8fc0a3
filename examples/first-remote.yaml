# A remote filesystem that needs no server: rclone serves a directory of the pod's own node. Use it to see
# how Mountwright repairs a pod's mount after rclone is killed. See docs/healing.md.
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata:
  name: trial
spec:
  allowedNamespaces: {}
  fuse:
    image: docker.io/rclone/rclone:1.71
    command:
      - rclone
      - mount
      - /backend
      - $(MOUNT_POINT)
      - --allow-other
      - --umask=0
      - --vfs-cache-mode=writes
      - --vfs-write-back=1s
      - --vfs-cache-max-size=1G
    flushPeriodSeconds: 0
    podTemplate:
      spec:
        containers:
          - name: client
            volumeMounts:
              - {name: backend, mountPath: /backend}
        volumes:
          - name: backend
            hostPath: {path: /var/lib/mountwright-trial, type: DirectoryOrCreate}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: trial
provisioner: csi.mountwright.dev
parameters: {filesystem: trial}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: remote
spec:
  storageClassName: trial
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: writer
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
  containers:
    - name: writer
      image: docker.io/library/busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: remote}
