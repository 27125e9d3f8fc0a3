# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: storageclassprofiles.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: StorageClassProfile
    plural: storageclassprofiles
    singular: storageclassprofile
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.storageClassName
      name: Class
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
        description: "A storage class that must exist: one that is there, one to make, or one whose driver is installed first."
        properties:
          spec:
            description: "One of three modes: `existingClass`; `class`; or `driver`, with `class` optional."
            properties:
              class:
                description: >-
                  The class to keep, under the profile's name. With `driver`, what it leaves out
                  comes from the bundle.
                nullable: true
                properties:
                  allowVolumeExpansion:
                    description: "Whether claims may grow. Absent: the bundle's, or false."
                    nullable: true
                    type: boolean
                  mountOptions:
                    description: "Mount options for its volumes. Absent or empty: the bundle's."
                    items:
                      type: string
                    type: array
                  parameters:
                    additionalProperties:
                      type: string
                    description: Its parameters.
                    maxProperties: 512
                    type: object
                  provisioner:
                    description: The provisioner.
                    maxLength: 317
                    minLength: 1
                    nullable: true
                    type: string
                  reclaimPolicy:
                    description: "What becomes of a volume whose claim is deleted. Absent: Retain."
                    enum:
                    - Retain
                    - Delete
                    - null
                    nullable: true
                    type: string
                  volumeBindingMode:
                    description: "When a claim gets its volume. Absent: the bundle's, or Immediate."
                    enum:
                    - Immediate
                    - WaitForFirstConsumer
                    - null
                    nullable: true
                    type: string
                type: object
              driver:
                description: The driver to install first.
                nullable: true
                properties:
                  bundle:
                    description: "`nfs`, or one of the chart's `profiles.bundles`."
                    maxLength: 40
                    minLength: 1
                    type: string
                  imageRepository:
                    description: >-
                      What the names of the bundle's images begin with, such as
                      `registry.example/acs`.
                    nullable: true
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._:/-]*$
                    type: string
                  options:
                    additionalProperties:
                      type: string
                    description: The bundle's own settings, such as `maxVolumesPerNode`.
                    type: object
                  secretName:
                    description: A Secret in Mountwright's namespace, with the keys that the bundle needs.
                    nullable: true
                    type: string
                required:
                - bundle
                type: object
              existingClass:
                description: A class that someone else keeps.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
            type: object
            x-kubernetes-validations:
            - message: name either existingClass, or class, or driver with class optional
              rule: has(self.existingClass) != (has(self.class) || has(self.driver))
            - message: a class needs a provisioner, unless it has a driver, which brings its own
              rule: "!has(self.class) || has(self.class.provisioner) != has(self.driver)"
            - message: the mode and the bundle cannot change; make another profile
              rule: "has(self.existingClass) == has(oldSelf.existingClass) && (has(self.driver) ? has(oldSelf.driver) && self.driver.bundle == oldSelf.driver.bundle : !has(oldSelf.driver))"
            - message: Kubernetes lets no class change its provisioner; make another profile
              rule: "(has(self.class) && has(self.class.provisioner)) ? (has(oldSelf.class) && has(oldSelf.class.provisioner)) && self.class.provisioner == oldSelf.class.provisioner : !(has(oldSelf.class) && has(oldSelf.class.provisioner))"
            - message: Kubernetes lets no class change its parameters; make another profile
              rule: "(has(self.class) && has(self.class.parameters)) ? (has(oldSelf.class) && has(oldSelf.class.parameters)) && self.class.parameters == oldSelf.class.parameters : !(has(oldSelf.class) && has(oldSelf.class.parameters))"
            - message: Kubernetes lets no class change its reclaimPolicy; make another profile
              rule: "(has(self.class) && has(self.class.reclaimPolicy)) ? (has(oldSelf.class) && has(oldSelf.class.reclaimPolicy)) && self.class.reclaimPolicy == oldSelf.class.reclaimPolicy : !(has(oldSelf.class) && has(oldSelf.class.reclaimPolicy))"
            - message: Kubernetes lets no class change its volumeBindingMode; make another profile
              rule: "(has(self.class) && has(self.class.volumeBindingMode)) ? (has(oldSelf.class) && has(oldSelf.class.volumeBindingMode)) && self.class.volumeBindingMode == oldSelf.class.volumeBindingMode : !(has(oldSelf.class) && has(oldSelf.class.volumeBindingMode))"
          status:
            description: Whether the class can be used.
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  `Ready` is true while the class exists, and the profile's driver serves. `Progressing` is true while
                  that driver rolls out, or the class is being made.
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
              storageClassName:
                description: The class for claims to name, while it exists.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: StorageClassProfile
        type: object
    served: true
    storage: true
    subresources:
      status: {}
