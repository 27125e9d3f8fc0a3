# Mountwright's own volumes, which are served over NFS to ReadWriteMany claims. There is nothing to install.
class:
  provisioner: csi.mountwright.dev
  volumeBindingMode: WaitForFirstConsumer
  allowVolumeExpansion: true
