# A claim that pods on every node can mount, and an NFSShare that lets one network outside the cluster
# read the same volume. See docs/shares.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: results}
spec:
  storageClassName: mountwright
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: mountwright.dev/v1alpha1
kind: NFSShare
metadata: {name: results}
spec:
  claimName: results
  clients: [192.0.2.0/24]
  readOnly: true
  service: {type: NodePort}
