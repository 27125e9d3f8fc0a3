apiVersion: v1
kind: List
items:
- apiVersion: rainbond.io/v1alpha1
  kind: RainbondVolume
  metadata:
    name: rainbondvolumerwo
    namespace: rbd-system
  spec:
    csiPlugin: {}
    imageRepository: registry.example/acs
    storageClassParameters: {}
- apiVersion: rainbond.io/v1alpha1
  kind: RainbondVolume
  metadata:
    name: rainbondvolumerwx
    namespace: rbd-system
  spec:
    csiPlugin:
      aliyunNas:
        accessKeyID: ""
        accessKeySecret: ""
    imageRepository: registry.example/acs
    storageClassName: rainbondvolumerwx
    storageClassParameters:
      parameters:
        archiveOnDelete: "true"
        server: nas.example:/
        volumeAs: subpath
      provisioner: nasplugin.csi.alibabacloud.com
