# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: storagepools.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: StoragePool
    plural: storagepools
    singular: storagepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.readyNodes
      name: Nodes
      type: integer
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .status.available
      name: Available
      type: string
    - jsonPath: .status.volumes
      name: Volumes
      type: integer
    - jsonPath: .status.orphans
      name: Orphans
      type: integer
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
        description: Storage on the nodes' own disks, from which a storage class makes volumes.
        properties:
          spec:
            description: Where the pool lives on each node, and who may use it.
            properties:
              allowedNamespaces:
                description: "The namespaces whose claims may use the pool. Absent: all."
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that must all hold.
                    items:
                      properties:
                        key:
                          description: The label's name.
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for `In` and `NotIn`.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that must all be present, with these values.
                    type: object
                type: object
              nodes:
                description: Each node takes the first entry that matches it.
                items:
                  properties:
                    file:
                      description: Keep each volume as a preallocated image file in a directory.
                      nullable: true
                      properties:
                        limit:
                          description: "The most that the pool's volumes on one node may add up to. Absent: no limit."
                          minimum: 0.0
                          nullable: true
                          pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                          x-kubernetes-int-or-string: true
                        path:
                          description: The directory on the node. It is made if it does not exist.
                          maxLength: 1024
                          type: string
                          x-kubernetes-validations:
                          - message: must be an absolute path, such as /var/lib/mountwright/pools/fast
                            rule: self.startsWith('/')
                          - message: "must not be /: give the pool a directory of its own"
                            rule: "!self.matches('^/+$')"
                          - message: must not contain . or .. as a component
                            rule: "!self.matches('/[.][.]?(/|$)')"
                        reserve:
                          description: |-
                            Space on the directory's filesystem that volumes leave free: a size, or a percentage of the
                            filesystem. Absent: the 15% at which kubelet evicts pods, plus 5% or 5Gi, whichever is less.
                          minimum: 0.0
                          nullable: true
                          pattern: ^((100|[0-9]{1,2})%|[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?)$
                          x-kubernetes-int-or-string: true
                      required:
                      - path
                      type: object
                    lvm:
                      description: Keep each volume as an LVM logical volume.
                      nullable: true
                      properties:
                        devices:
                          description: |-
                            Blank disks to make the group from, and to add to it later. One that bears any signature
                            is refused. Prefer names under /dev/disk/by-id, which do not change.
                          items:
                            pattern: ^/dev/[A-Za-z0-9_.:+@=/-]+$
                            type: string
                          maxItems: 64
                          type: array
                          x-kubernetes-list-type: set
                        thin:
                          description: "Make thin volumes, which take space only as they are written. Absent: thick ones."
                          nullable: true
                          properties:
                            overcommitPercent:
                              description: "What the volumes' sizes may add up to, as a percentage of the thin pool's. Absent: 100."
                              format: int32
                              maximum: 100000.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            pool:
                              description: The thin pool in each group. It is made in a group that was made from `devices`.
                              pattern: ^[A-Za-z0-9+_][A-Za-z0-9+_.-]{0,126}$
                              type: string
                          required:
                          - pool
                          type: object
                        volumeGroups:
                          description: The volume groups to use. Each volume goes to the one with the most room.
                          items:
                            pattern: ^[A-Za-z0-9+_][A-Za-z0-9+_.-]{0,126}$
                            type: string
                          maxItems: 64
                          minItems: 1
                          type: array
                          x-kubernetes-list-type: set
                      required:
                      - volumeGroups
                      type: object
                      x-kubernetes-validations:
                      - message: "devices make one volume group: name exactly one"
                        rule: "!has(self.devices) || size(self.devices) == 0 || size(self.volumeGroups) == 1"
                    nodeNames:
                      description: "The nodes that this entry is for, by name. They must match `selector` too. Absent: any."
                      items:
                        type: string
                      type: array
                    selector:
                      description: |-
                        The nodes that this entry is for. Absent: any. An entry that names no storage keeps the
                        pool off its nodes.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Requirements that must all hold.
                          items:
                            properties:
                              key:
                                description: The label's name.
                                type: string
                              operator:
                                description: How the label relates to `values`.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: The values for `In` and `NotIn`.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values; Exists and DoesNotExist take none
                              rule: >-
                                (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                0)
                          maxItems: 64
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: Labels that must all be present, with these values.
                          type: object
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: "an entry names one kind of storage: keep either file or lvm"
                    rule: "!(has(self.file) && has(self.lvm))"
                maxItems: 1024
                minItems: 1
                type: array
            required:
            - nodes
            type: object
          status:
            description: The sum of what the nodes' agents found.
            nullable: true
            properties:
              available:
                default: "0"
                description: What is left for new volumes, rounded down. One volume must fit on one node.
                minimum: 0.0
                nullable: true
                pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                x-kubernetes-int-or-string: true
              capacity:
                default: "0"
                description: What those nodes can hold in all, rounded down.
                minimum: 0.0
                nullable: true
                pattern: ^[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?$
                x-kubernetes-int-or-string: true
              conditions:
                default: []
                description: "`Ready` is true when the pool works on every node that it selects."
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
              nodes:
                default: 0
                description: How many nodes the pool selects.
                format: uint32
                minimum: 0.0
                type: integer
              orphans:
                default: 0
                description: How many volumes on its disks no object claims. Each StorageNode lists its own.
                format: uint32
                minimum: 0.0
                type: integer
              readyNodes:
                default: 0
                description: On how many of them it works.
                format: uint32
                minimum: 0.0
                type: integer
              volumes:
                default: 0
                description: How many volumes were made from the pool.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: StoragePool
        type: object
    served: true
    storage: true
    subresources:
      status: {}
