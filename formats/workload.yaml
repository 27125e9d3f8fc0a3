# What make.sh stores: an object of every kind, and a volume of every sort, which holds its claim's name.
---
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata: {name: files}
spec: {nodes: [{nodeNames: [node1], file: {path: /srv/pool, reserve: 0%, limit: 1Gi}}]}
---
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata: {name: thick}
spec: {nodes: [{nodeNames: [node2], lvm: {volumeGroups: [thick], devices: [/dev/scratch0]}}]}
---
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata: {name: thin}
spec: {nodes: [{nodeNames: [node2], lvm: {volumeGroups: [thin], devices: [/dev/scratch1], thin: {pool: pool}}}]}
---
apiVersion: mountwright.dev/v1alpha1
kind: RemoteFilesystem
metadata: {name: stored}
spec: {allowedNamespaces: {matchLabels: {team: a}}, fuse: {image: client, command: [client, "$(MOUNT_POINT)"], secretName: keys}}
---
apiVersion: mountwright.dev/v1alpha1
kind: NFSShare
metadata: {name: stored}
spec: {claimName: ext4, clients: [192.0.2.0/24], readOnly: true}
---
apiVersion: mountwright.dev/v1alpha1
kind: CredentialRotation
metadata: {name: stored, namespace: mountwright}
spec: {suspend: true, source: {sts: {endpoint: "https://s3.example", secretRef: {name: signer}}}, target: {secretName: keys}}
---
apiVersion: mountwright.dev/v1alpha1
kind: NodeDirectory
metadata: {name: stored}
spec: {directories: [{path: /srv/stored, uid: 7, gid: 7, mode: "0750"}]}
---
apiVersion: mountwright.dev/v1alpha1
kind: StorageClassProfile
metadata: {name: stored}
spec: {class: {provisioner: csi.mountwright.dev, parameters: {pool: files}}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: files}
provisioner: csi.mountwright.dev
parameters: {pool: files}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: xfs}
provisioner: csi.mountwright.dev
parameters: {pool: files, csi.storage.k8s.io/fstype: xfs}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: thick}
provisioner: csi.mountwright.dev
parameters: {pool: thick}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: thin}
provisioner: csi.mountwright.dev
parameters: {pool: thin}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ext4}
spec: {storageClassName: files, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: xfs}
spec: {storageClassName: xfs, accessModes: [ReadWriteOnce], resources: {requests: {storage: 300Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw}
spec: {storageClassName: files, accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: thick}
spec: {storageClassName: thick, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: thin}
spec: {storageClassName: thin, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: thick-raw}
spec: {storageClassName: thick, accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: 4Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: files}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:lab
      command: [sh, -ec, 'for v in ext4 xfs; do echo $v > /$v/name; done; echo raw | dd of=/raw conv=fsync']
      volumeMounts: [{name: ext4, mountPath: /ext4}, {name: xfs, mountPath: /xfs}]
      volumeDevices: [{name: raw, devicePath: /raw}]
  volumes:
    - {name: ext4, persistentVolumeClaim: {claimName: ext4}}
    - {name: xfs, persistentVolumeClaim: {claimName: xfs}}
    - {name: raw, persistentVolumeClaim: {claimName: raw}}
---
apiVersion: v1
kind: Pod
metadata: {name: lvm}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:lab
      command: [sh, -ec, 'for v in thick thin; do echo $v > /$v/name; done; echo thick-raw | dd of=/thick-raw conv=fsync']
      volumeMounts: [{name: thick, mountPath: /thick}, {name: thin, mountPath: /thin}]
      volumeDevices: [{name: thick-raw, devicePath: /thick-raw}]
  volumes:
    - {name: thick, persistentVolumeClaim: {claimName: thick}}
    - {name: thin, persistentVolumeClaim: {claimName: thin}}
    - {name: thick-raw, persistentVolumeClaim: {claimName: thick-raw}}
