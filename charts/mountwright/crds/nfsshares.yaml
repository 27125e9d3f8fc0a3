# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: nfsshares.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: NFSShare
    plural: nfsshares
    singular: nfsshare
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.endpoints[0].host
      name: Host
      type: string
    - jsonPath: .status.endpoints[0].port
      name: Port
      type: integer
    - jsonPath: .status.endpoints[0].path
      name: Path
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
        description: Serves a claim's volume over NFSv4 to the listed clients.
        properties:
          spec:
            description: What to share, and with whom.
            properties:
              claimName:
                description: >-
                  A claim in this namespace. Another CSI driver's is shared only while a pod
                  mounts it.
                maxLength: 253
                minLength: 1
                type: string
              clients:
                description: >-
                  The addresses and networks that may mount it, such as `192.0.2.7` or
                  `192.0.2.0/24`.
                items:
                  maxLength: 49
                  pattern: ^[0-9a-fA-F:.]+(/[0-9]{1,3})?$
                  type: string
                maxItems: 256
                minItems: 1
                type: array
              path:
                default: /
                description: >-
                  The path that clients mount. It only names the export, which is always the
                  whole volume.
                maxLength: 255
                pattern: ^(/|(/[A-Za-z0-9._@+=-]+)+)$
                type: string
              readOnly:
                default: false
                description: Refuse their writes.
                type: boolean
              rootSquash:
                default: true
                description: Treat a client's root as user and group 65534.
                type: boolean
              service:
                default:
                  type: ClusterIP
                description: How clients reach it.
                properties:
                  nodePort:
                    description: "The port on the volume's node. Absent: Kubernetes chooses one."
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  type:
                    default: ClusterIP
                    description: The type of the Service, which is in Mountwright's namespace.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                type: object
                x-kubernetes-validations:
                - message: nodePort needs the type NodePort or LoadBalancer
                  rule: "!has(self.nodePort) || self.type != 'ClusterIP'"
            required:
            - claimName
            - clients
            type: object
          status:
            description: Whether and where it is served.
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Ready` is true when the server has answered an NFS request with these settings."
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
              endpoints:
                default: []
                description: Where clients mount it.
                items:
                  properties:
                    host:
                      description: An address or a host name.
                      type: string
                    path:
                      description: The path to mount.
                      type: string
                    port:
                      description: The TCP port.
                      format: int32
                      type: integer
                  required:
                  - host
                  - path
                  - port
                  type: object
                type: array
            type: object
        required:
        - spec
        title: NFSShare
        type: object
    served: true
    storage: true
    subresources:
      status: {}
