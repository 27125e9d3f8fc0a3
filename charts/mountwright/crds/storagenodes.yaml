# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: storagenodes.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: StorageNode
    plural: storagenodes
    singular: storagenode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[0].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Mountwright's view of the Node of the same name. Read it; Mountwright writes it.
        properties:
          spec:
            description: What the controller resolved for this node.
            properties:
              directories:
                default: []
                description: One entry for each NodeDirectory that matches this node.
                items:
                  properties:
                    entries:
                      description: Its directories, with annotations resolved.
                      items:
                        properties:
                          gid:
                            description: Its group, likewise.
                            format: int64
                            maximum: 4294967294.0
                            minimum: 0.0
                            nullable: true
                            type: integer
                          mode:
                            description: "Its mode in octal, in quotes. Absent: \"0755\" if it is new, and otherwise as it is."
                            nullable: true
                            pattern: ^0?[0-7]{3,4}$
                            type: string
                          path:
                            description: The path from there, which may not.
                            type: string
                          root:
                            description: An absolute path, which may have symbolic links.
                            type: string
                          uid:
                            description: "Its owner. Absent: root if it is new, and otherwise as it is."
                            format: int64
                            maximum: 4294967294.0
                            minimum: 0.0
                            nullable: true
                            type: integer
                        required:
                        - path
                        - root
                        type: object
                      type: array
                    name:
                      description: The NodeDirectory.
                      type: string
                  required:
                  - entries
                  - name
                  type: object
                type: array
              exports:
                default: []
                description: One entry for each NFS server on this node.
                items:
                  properties:
                    leaseSeconds:
                      description: How long a silent client keeps its locks.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    localVolume:
                      description: "Its LocalVolume. Absent: serve what a pod on this node has mounted."
                      nullable: true
                      type: string
                    mountOptions:
                      description: The options to mount the LocalVolume with.
                      items:
                        type: string
                      type: array
                    name:
                      description: The export's name, which its server also goes by.
                      type: string
                    path:
                      description: The path that clients mount.
                      type: string
                    pods:
                      description: "Without one: the UIDs of the pods whose mount may be served."
                      items:
                        type: string
                      type: array
                    rules:
                      default: []
                      description: >-
                        Who may mount it. The first rule that matches counts. With none, nothing is
                        served.
                      items:
                        properties:
                          network:
                            description: The clients' network.
                            type: string
                          privilegedPort:
                            description: Accept only source ports below 1024, which a node's ordinary users cannot have.
                            type: boolean
                          readOnly:
                            description: Refuse writes.
                            type: boolean
                          rootSquash:
                            description: Treat root as user 65534.
                            type: boolean
                        required:
                        - network
                        - privilegedPort
                        - readOnly
                        - rootSquash
                        type: object
                      type: array
                    volume:
                      description: The PersistentVolume.
                      type: string
                  required:
                  - leaseSeconds
                  - name
                  - path
                  - volume
                  type: object
                type: array
              pods:
                default: []
                description: The pods whose mounts may need repair.
                items:
                  properties:
                    name:
                      description: Its name.
                      type: string
                    namespace:
                      description: Its namespace.
                      type: string
                    repair:
                      default: Remount
                      description: Its annotation `mountwright.dev/repair`.
                      enum:
                      - Remount
                      - Restart
                      - "Off"
                      type: string
                    terminating:
                      default: false
                      description: It is being deleted.
                      type: boolean
                    uid:
                      description: The pod's UID.
                      type: string
                  required:
                  - name
                  - namespace
                  - uid
                  type: object
                type: array
              pools:
                default: []
                description: One entry for each place where a pool keeps volumes on this node.
                items:
                  properties:
                    devices:
                      description: The disks to make the volume group from.
                      items:
                        type: string
                      type: array
                    limit:
                      description: The most that volumes there may add up to.
                      minimum: 0.0
                      nullable: true
                      pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                      x-kubernetes-int-or-string: true
                    location:
                      description: Where its volumes go.
                      oneOf:
                      - required:
                        - directory
                      - required:
                        - volumeGroup
                      - required:
                        - thinPool
                      - required:
                        - hostPath
                      properties:
                        directory:
                          description: The directory of a file pool.
                          type: string
                        hostPath:
                          description: >-
                            Where a volume of local-lvm-provisioner is mounted. It may be in any volume
                            group.
                          type: string
                        thinPool:
                          description: An LVM thin pool, as `group/pool`.
                          type: string
                        volumeGroup:
                          description: An LVM volume group.
                          type: string
                      type: object
                    name:
                      description: The StoragePool.
                      type: string
                    overcommitPercent:
                      description: "What volumes may add up to, as a percentage of the thin pool. Absent: 100."
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    reserve:
                      description: "Space that volumes leave free there. Absent: the default."
                      minimum: 0.0
                      nullable: true
                      pattern: ^((100|[0-9]{1,2})%|[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?)$
                      x-kubernetes-int-or-string: true
                  required:
                  - location
                  - name
                  type: object
                type: array
              remotes:
                default: []
                description: One entry for each mount of a remote filesystem that this node's pods need.
                items:
                  properties:
                    erase:
                      description: The directories of deleted claims that the agent is to remove.
                      items:
                        type: string
                      type: array
                    filesystem:
                      description: The RemoteFilesystem, or the PersistentVolume of a ReadWriteMany claim.
                      type: string
                    flushPeriodSeconds:
                      description: As in the RemoteFilesystem.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    hangTimeoutSeconds:
                      description: As in the RemoteFilesystem.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    kernel:
                      description: "What the agent mounts. Absent: a helper does."
                      nullable: true
                      properties:
                        options:
                          description: Mount options.
                          items:
                            type: string
                          type: array
                        source:
                          description: What to mount, such as `host:/path`.
                          minLength: 1
                          type: string
                        type:
                          description: The kernel's name for the filesystem, such as `nfs4`.
                          pattern: ^[a-z0-9_]+$
                          type: string
                      required:
                      - source
                      - type
                      type: object
                    name:
                      description: The name of this mount of the filesystem.
                      type: string
                    problem:
                      description: Why it cannot be mounted now, such as a helper that does not run.
                      nullable: true
                      type: string
                    readOnly:
                      default: false
                      description: Pods get it read-only.
                      type: boolean
                    users:
                      default: []
                      description: The pods' volumes that it serves.
                      items:
                        properties:
                          path:
                            default: ""
                            description: The volume's directory in the filesystem.
                            type: string
                          pod:
                            description: The pod's UID.
                            type: string
                          refusal:
                            description: Why the pod may not mount it. A mount that it has already stays.
                            nullable: true
                            type: string
                          volume:
                            description: The PersistentVolume's name.
                            type: string
                        required:
                        - pod
                        - volume
                        type: object
                      type: array
                  required:
                  - filesystem
                  - name
                  type: object
                type: array
            type: object
          status:
            description: What the node's agent found.
            nullable: true
            properties:
              addresses:
                default: []
                description: "While it mounts a ReadWriteMany volume: the addresses that its requests may come from."
                items:
                  type: string
                type: array
              conditions:
                default: []
                description: "`Ready` is true when kubelet has accepted the driver and every pool works."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              directories:
                default: []
                description: One entry for each entry of `spec.directories` that has been carried out.
                items:
                  properties:
                    digest:
                      description: A digest of that entry, as it was carried out.
                      type: string
                    name:
                      description: The entry of `spec.directories`.
                      type: string
                    problems:
                      default: []
                      description: The directories that are not as they should be, and why.
                      items:
                        type: string
                      type: array
                  required:
                  - digest
                  - name
                  type: object
                type: array
              exports:
                default: []
                description: One entry for each entry of `spec.exports` that has been examined.
                items:
                  properties:
                    answered:
                      description: "A digest of the entry with which its server last answered. Absent: it does not answer."
                      nullable: true
                      type: string
                    name:
                      description: The entry of `spec.exports`.
                      type: string
                    problem:
                      description: What is wrong.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                type: array
              pools:
                default: []
                description: One entry for each entry of `spec.pools` that has been examined.
                items:
                  properties:
                    capacity:
                      default: "0"
                      description: What volumes there can add up to, those that exist included.
                      minimum: 0.0
                      nullable: true
                      pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                      x-kubernetes-int-or-string: true
                    location:
                      description: The place that was examined.
                      oneOf:
                      - required:
                        - directory
                      - required:
                        - volumeGroup
                      - required:
                        - thinPool
                      - required:
                        - hostPath
                      properties:
                        directory:
                          description: The directory of a file pool.
                          type: string
                        hostPath:
                          description: >-
                            Where a volume of local-lvm-provisioner is mounted. It may be in any volume
                            group.
                          type: string
                        thinPool:
                          description: An LVM thin pool, as `group/pool`.
                          type: string
                        volumeGroup:
                          description: An LVM volume group.
                          type: string
                      type: object
                    name:
                      description: The StoragePool.
                      type: string
                    orphanCount:
                      default: 0
                      description: How many volumes there no LocalVolume claims. They are never erased unasked.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    orphanSize:
                      default: "0"
                      description: The space that they take.
                      minimum: 0.0
                      nullable: true
                      pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                      x-kubernetes-int-or-string: true
                    orphans:
                      description: The largest 100 of them.
                      items:
                        properties:
                          claim:
                            description: "The claim that last had it, as `namespace/name`. Absent: its record cannot be read."
                            nullable: true
                            type: string
                          id:
                            description: The volume's id, which was its PersistentVolume's handle.
                            type: string
                          size:
                            description: Its size.
                            minimum: 0.0
                            pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                            x-kubernetes-int-or-string: true
                        required:
                        - id
                        - size
                        type: object
                      type: array
                    problem:
                      description: "Why no volume can be made there, and the cure. Absent: it works."
                      nullable: true
                      type: string
                    unit:
                      description: "Volumes there have a multiple of this size, such as a volume group's extent. Absent: 1Mi."
                      minimum: 0.0
                      nullable: true
                      pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                      x-kubernetes-int-or-string: true
                  required:
                  - location
                  - name
                  type: object
                type: array
              remotes:
                default: []
                description: >-
                  One entry for each entry of `spec.remotes` that has been examined, or is still
                  mounted.
                items:
                  properties:
                    eraseProblem:
                      description: Why the others are not.
                      nullable: true
                      type: string
                    erased:
                      description: The directories of `erase` that are gone.
                      items:
                        type: string
                      type: array
                    inUse:
                      default: false
                      description: A pod has it mounted.
                      type: boolean
                    name:
                      description: The entry of `spec.remotes`.
                      type: string
                    oldSecret:
                      default: false
                      description: The client's Secret has changed since it started.
                      type: boolean
                    problem:
                      description: What is wrong.
                      nullable: true
                      type: string
                    serving:
                      default: false
                      description: It is mounted. With a `problem` too, it is slow.
                      type: boolean
                  required:
                  - name
                  type: object
                type: array
            type: object
        required:
        - spec
        title: StorageNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
