# Kubernetes' snapshot API, for a cluster that lacks it. Unknown fields are kept, so a snapshot-controller of any
# version works with these, and its own CRDs can be applied over them.
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: volumesnapshotclasses.snapshot.storage.k8s.io
    annotations: &approval
      api-approved.kubernetes.io: unapproved, Mountwright's stand-in for the CRD of kubernetes-csi/external-snapshotter
  spec:
    group: snapshot.storage.k8s.io
    scope: Cluster
    names:
      kind: VolumeSnapshotClass
      plural: volumesnapshotclasses
      singular: volumesnapshotclass
      shortNames: [vsclass, vsclasses]
    versions:
      - name: v1
        served: true
        storage: true
        additionalPrinterColumns:
          - {name: Driver, type: string, jsonPath: .driver}
          - {name: DeletionPolicy, type: string, jsonPath: .deletionPolicy}
          - &age {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        schema:
          openAPIV3Schema:
            description: The settings with which one CSI driver takes snapshots.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            required: [driver, deletionPolicy]
            properties:
              driver: {description: The CSI driver., type: string}
              deletionPolicy: &policy
                description: Whether the data goes with its VolumeSnapshot.
                type: string
                enum: [Delete, Retain]
              parameters: {description: For the driver., type: object, additionalProperties: {type: string}}

- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: volumesnapshotcontents.snapshot.storage.k8s.io
    annotations: *approval
  spec:
    group: snapshot.storage.k8s.io
    scope: Cluster
    names:
      kind: VolumeSnapshotContent
      plural: volumesnapshotcontents
      singular: volumesnapshotcontent
      shortNames: [vsc, vscs]
    versions:
      - name: v1
        served: true
        storage: true
        subresources: {status: {}}
        additionalPrinterColumns:
          - &ready {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
          - {name: RestoreSize, type: integer, jsonPath: .status.restoreSize}
          - {name: DeletionPolicy, type: string, jsonPath: .spec.deletionPolicy}
          - {name: Driver, type: string, jsonPath: .spec.driver}
          - {name: VolumeSnapshot, type: string, jsonPath: .spec.volumeSnapshotRef.name}
          - {name: VolumeSnapshotNamespace, type: string, jsonPath: .spec.volumeSnapshotRef.namespace}
          - *age
        schema:
          openAPIV3Schema:
            description: A snapshot as its driver has it. It is to a VolumeSnapshot what a PersistentVolume is to a claim.
            type: object
            required: [spec]
            properties:
              spec:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                required: [driver, deletionPolicy, source, volumeSnapshotRef]
                properties:
                  driver: {description: The CSI driver., type: string}
                  deletionPolicy: *policy
                  volumeSnapshotClassName: {description: The class that it was taken with., type: string}
                  sourceVolumeMode: {description: "That of its volume: Filesystem or Block.", type: string}
                  source:
                    description: The volume to take it of, or a snapshot that exists already.
                    type: object
                    x-kubernetes-validations:
                      - {rule: "has(self.volumeHandle) != has(self.snapshotHandle)", message: name either a volume or a snapshot}
                      - &fixed {rule: self == oldSelf, message: the source cannot be changed}
                    properties:
                      volumeHandle: {type: string}
                      snapshotHandle: {type: string}
                  volumeSnapshotRef:
                    description: The one VolumeSnapshot that may use it.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required: [namespace, name]
                    properties:
                      namespace: {type: string}
                      name: {type: string}
                      uid: {type: string}
              status:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  snapshotHandle: {description: What its driver finds it by., type: string}
                  creationTime: {description: "Its instant, in nanoseconds since 1970.", type: integer, format: int64}
                  readyToUse: &usable {description: A claim can be made from it., type: boolean}
                  restoreSize: {description: The least bytes that such a claim must have., type: integer, format: int64, minimum: 0}
                  error: &error
                    description: Why it is not ready.
                    type: object
                    properties:
                      message: {type: string}
                      time: {type: string, format: date-time}

- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: volumesnapshots.snapshot.storage.k8s.io
    annotations: *approval
  spec:
    group: snapshot.storage.k8s.io
    scope: Namespaced
    names:
      kind: VolumeSnapshot
      plural: volumesnapshots
      singular: volumesnapshot
      shortNames: [vs]
    versions:
      - name: v1
        served: true
        storage: true
        subresources: {status: {}}
        additionalPrinterColumns:
          - *ready
          - {name: SourcePVC, type: string, jsonPath: .spec.source.persistentVolumeClaimName}
          - {name: RestoreSize, type: string, jsonPath: .status.restoreSize}
          - {name: SnapshotClass, type: string, jsonPath: .spec.volumeSnapshotClassName}
          - {name: CreationTime, type: date, jsonPath: .status.creationTime}
          - *age
          - {name: Error, type: string, priority: 1, jsonPath: .status.error.message}
        schema:
          openAPIV3Schema:
            description: A claim's contents at one instant, from which new claims can be made.
            type: object
            required: [spec]
            properties:
              spec:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                required: [source]
                properties:
                  volumeSnapshotClassName:
                    description: "Absent: the default class of the claim's driver."
                    type: string
                    minLength: 1
                  source:
                    description: The claim to take it of, or the content of a snapshot that exists already.
                    type: object
                    x-kubernetes-validations:
                      - rule: has(self.persistentVolumeClaimName) != has(self.volumeSnapshotContentName)
                        message: name either a claim or a content
                      - *fixed
                    properties:
                      persistentVolumeClaimName: {type: string}
                      volumeSnapshotContentName: {type: string}
              status:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  boundVolumeSnapshotContentName: {description: Its content., type: string}
                  creationTime: {description: "Its instant, once that is fixed.", type: string, format: date-time}
                  readyToUse: *usable
                  restoreSize: {description: The least size that such a claim must have., x-kubernetes-int-or-string: true}
                  error: *error
