# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: localvolumes.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: LocalVolume
    plural: localvolumes
    singular: localvolume
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .spec.state
      name: State
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .spec.size
      name: Size
      type: string
    - jsonPath: .spec.claim.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.claim.name
      name: Claim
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
        description: One volume on one node, named by its id. Read it; Mountwright writes it.
        properties:
          spec:
            description: What the controller ordered.
            properties:
              claim:
                description: The claim that has it, or last had it.
                nullable: true
                properties:
                  name:
                    description: The claim's name.
                    type: string
                  namespace:
                    description: The claim's namespace.
                    type: string
                  storageClassName:
                    default: ""
                    description: The claim's storage class.
                    type: string
                  uid:
                    description: The claim's UID.
                    type: string
                required:
                - name
                - namespace
                - uid
                type: object
              filesystem:
                description: Its filesystem; `none` for a raw block volume.
                enum:
                - ext4
                - xfs
                - none
                type: string
              location:
                description: Where it is on the node.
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
              mounted:
                description: "For a volume at a `hostPath`: keep it mounted there."
                type: boolean
              node:
                description: The node that holds it.
                type: string
              pool:
                description: The StoragePool that it was made from. The volume outlives the pool.
                type: string
              root:
                description: The owner and mode that its root directory starts with.
                nullable: true
                properties:
                  gid:
                    description: The group.
                    format: int64
                    maximum: 4294967294.0
                    minimum: 0.0
                    type: integer
                  mode:
                    description: The permission bits, as a decimal number.
                    format: int32
                    maximum: 4095.0
                    minimum: 0.0
                    type: integer
                  uid:
                    description: The owner.
                    format: int64
                    maximum: 4294967294.0
                    minimum: 0.0
                    type: integer
                required:
                - gid
                - mode
                - uid
                type: object
              size:
                description: The size that it should have. A larger one orders it to grow.
                minimum: 0.0
                pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                x-kubernetes-int-or-string: true
              state:
                description: |-
                  `Provisioning`: make it; it holds no data yet. `Committed`: keep it; it is never made or
                  formatted again. `Erase`: destroy it. The state moves only in that order.
                enum:
                - Provisioning
                - Committed
                - Erase
                type: string
            required:
            - filesystem
            - location
            - node
            - pool
            - size
            - state
            type: object
            x-kubernetes-validations:
            - message: "state moves one way: Provisioning, Committed, Erase"
              rule: >-
                self.state == oldSelf.state || self.state == 'Erase' || oldSelf.state ==
                'Provisioning'
            - message: "a volume cannot move: node and location are fixed"
              rule: >-
                self.node == oldSelf.node && (self.location == oldSelf.location ||
                oldSelf.state == 'Provisioning')
          status:
            description: What the node's agent did.
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Ready` is true when the volume was last seen whole on its disk."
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
              foundIn:
                description: Where an earlier attempt left it, if that is not `spec.location`.
                nullable: true
                type: string
              growthProblem:
                description: Why it has not grown to `spec.size`.
                nullable: true
                type: string
              size:
                description: The size that it has, filesystem included.
                minimum: 0.0
                nullable: true
                pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                x-kubernetes-int-or-string: true
            type: object
        required:
        - spec
        title: LocalVolume
        type: object
    served: true
    storage: true
    subresources:
      status: {}
