apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.mountwright.dev
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  # A local volume needs no attach step, which would add seconds to a pod's start.
  attachRequired: false
  storageCapacity: true
  # Never change the owner of a volume that several nodes share.
  fsGroupPolicy: ReadWriteOnceWithFSType
  podInfoOnMount: true
  # No inline volumes: their attributes would let a pod name any volume on its node.
  volumeLifecycleModes: [Persistent]
