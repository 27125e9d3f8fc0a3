# The three modes of a StorageClassProfile: use an existing class, create a class, or create a class for a
# driver bundle. See docs/profiles.md.
apiVersion: mountwright.dev/v1alpha1
kind: StorageClassProfile
metadata: {name: local}
spec:
  existingClass: mountwright
---
apiVersion: mountwright.dev/v1alpha1
kind: StorageClassProfile
metadata: {name: databases}
spec:
  class:
    provisioner: csi.mountwright.dev
    parameters: {csi.storage.k8s.io/fstype: xfs}
    volumeBindingMode: WaitForFirstConsumer
---
apiVersion: mountwright.dev/v1alpha1
kind: StorageClassProfile
metadata: {name: shared}
spec:
  driver: {bundle: nfs}
