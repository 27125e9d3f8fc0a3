# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: remotefilesystems.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: RemoteFilesystem
    plural: remotefilesystems
    singular: remotefilesystem
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.clients
      name: Clients
      type: integer
    - jsonPath: .status.outdatedClients
      name: Outdated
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
        description: >-
          A filesystem that nodes mount over the network, and whose mounts are repaired
          inside running pods.
        properties:
          spec:
            description: How to mount it, and who may.
            properties:
              allowedNamespaces:
                description: The namespaces whose claims and pods may use it. `{}` is all.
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
              fuse:
                description: Mount it with a FUSE client, which runs in a helper pod.
                nullable: true
                properties:
                  command:
                    description: The client and its arguments. It must mount `$(MOUNT_POINT)` with `allow_other`.
                    items:
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  credentials:
                    default: AtStart
                    description: |-
                      How a running client gets the Secret's new keys. `AtStart`: it does not. `Process`: its AWS SDK
                      asks the keeper. `Swap`: a new client takes over.
                    enum:
                    - AtStart
                    - Process
                    - Swap
                    type: string
                  flushPeriodSeconds:
                    description: "How long a client runs on after its last pod, to write out what it has cached. Absent: 10."
                    format: int32
                    maximum: 1800.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  hangTimeoutSeconds:
                    description: "Kill and restart a client that has not answered for this long. Absent: only report it."
                    format: int32
                    minimum: 1.0
                    nullable: true
                    type: integer
                  image:
                    description: An image that has the client.
                    minLength: 1
                    type: string
                  isolation:
                    default: PerNode
                    description: One client for each node, or one for each volume on each node.
                    enum:
                    - PerNode
                    - PerVolume
                    type: string
                  podTemplate:
                    description: Merged over the helper pod, whose container is named `client`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  secretName:
                    description: |-
                      A Secret in Mountwright's namespace. The client gets its keys as variables, and as files in
                      /.mountwright/secret.
                    nullable: true
                    type: string
                required:
                - command
                - image
                type: object
                x-kubernetes-validations:
                - message: isolation cannot change
                  rule: self.isolation == oldSelf.isolation
              kernel:
                description: Have the node's kernel mount it.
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
              readOnly:
                default: false
                description: Every pod gets it read-only.
                type: boolean
            required:
            - allowedNamespaces
            type: object
            x-kubernetes-validations:
            - message: name either fuse or kernel
              rule: has(self.fuse) != has(self.kernel)
            - message: a filesystem cannot change between fuse and kernel
              rule: has(self.fuse) == has(oldSelf.fuse)
          status:
            description: The state of its mounts.
            nullable: true
            properties:
              clients:
                default: 0
                description: How many mounts of it the nodes have, or are making.
                format: uint32
                minimum: 0.0
                type: integer
              conditions:
                default: []
                description: "`Ready` is true when every mount of it works. With none, nothing has been checked, and it is Unknown."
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
              outdatedClients:
                default: 0
                description: >-
                  How many helpers run an earlier spec. Each stays until its pods have gone, or
                  it is deleted.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: RemoteFilesystem
        type: object
    served: true
    storage: true
    subresources:
      status: {}
