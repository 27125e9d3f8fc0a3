# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: nodedirectories.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: NodeDirectory
    plural: nodedirectories
    singular: nodedirectory
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.readyNodes
      name: Ready nodes
      type: integer
    - jsonPath: .status.nodes
      name: Nodes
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
          Directories that every matching node must have, with their owner and mode.
          Nothing is ever deleted.
        properties:
          spec:
            description: Which directories, on which nodes.
            properties:
              allowedRoots:
                description: |-
                  Every directory must lie below one of these. A root may be reached through symbolic links; nothing
                  below it may. Absent: `/`.
                items:
                  maxLength: 1024
                  pattern: ^(/[^/]+)+/?$
                  type: string
                maxItems: 64
                type: array
              directories:
                description: The directories.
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
                      description: The directory. Missing ones above it are made for root, with mode 0755.
                      maxLength: 1024
                      minLength: 1
                      type: string
                    uid:
                      description: "Its owner. Absent: root if it is new, and otherwise as it is."
                      format: int64
                      maximum: 4294967294.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    underAnnotation:
                      description: >-
                        An annotation of the StatefulSet, whose value is the absolute path that `path`
                        starts from.
                      nullable: true
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-validations:
                  - message: a path is absolute, or else relative and has underAnnotation
                    rule: has(self.underAnnotation) != self.path.startsWith('/')
                  - message: a path must not contain ..
                    rule: "!self.path.matches('(^|/)[.][.](/|$)')"
                maxItems: 256
                minItems: 1
                type: array
              forEach:
                description: Make the directories once for each of these objects.
                nullable: true
                properties:
                  statefulSets:
                    description: The StatefulSets that meet all of these conditions.
                    properties:
                      name:
                        description: Their name.
                        nullable: true
                        type: string
                      namespacePrefix:
                        description: Their namespace is this, or begins with this and a dash.
                        nullable: true
                        type: string
                      selector:
                        default: {}
                        description: Their labels.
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
                required:
                - statefulSets
                type: object
              nodeSelector:
                default: {}
                description: "The nodes. Absent: all."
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
            required:
            - directories
            type: object
            x-kubernetes-validations:
            - message: forEach needs allowedRoots, because its paths come from tenants
              rule: "!has(self.forEach) || (has(self.allowedRoots) && size(self.allowedRoots) > 0)"
            - message: underAnnotation needs forEach
              rule: has(self.forEach) || self.directories.all(d, !has(d.underAnnotation))
          status:
            description: How the nodes stand.
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Ready` is true when every matching node has every directory."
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
              failures:
                default: []
                description: "What is wrong, with its node or its StatefulSet: the first 100."
                items:
                  type: string
                type: array
              nodes:
                default: 0
                description: How many nodes match.
                format: uint32
                minimum: 0.0
                type: integer
              readyNodes:
                default: 0
                description: How many of them have every directory that could be worked out.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: NodeDirectory
        type: object
    served: true
    storage: true
    subresources:
      status: {}
