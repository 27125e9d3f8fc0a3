# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/name: mountwright
  name: credentialrotations.mountwright.dev
spec:
  group: mountwright.dev
  names:
    categories:
    - mountwright
    kind: CredentialRotation
    plural: credentialrotations
    singular: credentialrotation
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.lastRotation
      name: Rotated
      type: date
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .status.nextAttempt
      name: Next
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
        description: >-
          Renews the storage credential in a Secret before it expires. It belongs in
          Mountwright's namespace.
        properties:
          spec:
            description: Where credentials come from, and where they go.
            properties:
              after:
                description: Jobs to run, in order, after each new credential has been stored.
                items:
                  properties:
                    cronJobName:
                      description: A suspended CronJob in this namespace, whose Job template is used.
                      maxLength: 52
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      type: string
                  required:
                  - cronJobName
                  type: object
                maxItems: 16
                type: array
              schedule:
                description: "Also rotate at these times: five cron fields, in UTC. The real expiry always comes first."
                maxLength: 200
                nullable: true
                pattern: ^\S+( +\S+){4}$
                type: string
              source:
                description: The service that issues them.
                properties:
                  caBundle:
                    description: "The certificate authorities to trust, as PEM. Absent: the public ones."
                    nullable: true
                    type: string
                  http:
                    description: Any service that answers a POST with JSON.
                    nullable: true
                    properties:
                      form:
                        additionalProperties:
                          type: string
                        description: >-
                          A form to send. In a value, `$(KEY)` is that key of the target Secret, or else
                          of `secretRef`.
                        nullable: true
                        type: object
                      headers:
                        additionalProperties:
                          type: string
                        description: Headers to send, with `$(KEY)` as in `form`.
                        type: object
                      json:
                        additionalProperties:
                          type: string
                        description: A JSON object of strings to send, with `$(KEY)` as in `form`.
                        nullable: true
                        type: object
                      response:
                        description: >-
                          Where the reply has each field, as names or list positions joined by dots, such
                          as `data.ak`.
                        properties:
                          accessKeyId:
                            description: The access key's id.
                            type: string
                          expiration:
                            description: "When it expires: in RFC 3339, or in seconds or milliseconds since 1970."
                            nullable: true
                            type: string
                          expiresIn:
                            description: In how many seconds it expires.
                            nullable: true
                            type: string
                          lifetime:
                            description: Not a field but a time, such as `12h`, for a service that does not say.
                            nullable: true
                            pattern: ^([0-9]{1,5}[hms]){1,3}$
                            type: string
                          message:
                            description: The service's words on a refusal.
                            nullable: true
                            type: string
                          secretAccessKey:
                            description: The secret key.
                            type: string
                          sessionToken:
                            description: "The session token. Absent: there is none."
                            nullable: true
                            type: string
                          success:
                            description: What a reply must say, beyond HTTP's 2xx, to count.
                            nullable: true
                            properties:
                              equals:
                                description: Its value on success, as text, such as `"200"`.
                                type: string
                              field:
                                description: The field with the result.
                                type: string
                            required:
                            - equals
                            - field
                            type: object
                        required:
                        - accessKeyId
                        - secretAccessKey
                        type: object
                        x-kubernetes-validations:
                        - message: name one of expiration, expiresIn and lifetime
                          rule: "(has(self.expiration) ? 1 : 0) + (has(self.expiresIn) ? 1 : 0) + (has(self.lifetime) ? 1 : 0) == 1"
                      secretRef:
                        description: A Secret with further values.
                        nullable: true
                        properties:
                          name:
                            description: A Secret in this namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                            type: string
                        required:
                        - name
                        type: object
                      url:
                        description: Where to POST.
                        pattern: ^https?://[^\s@/]+(/\S*)?$
                        type: string
                    required:
                    - response
                    - url
                    type: object
                    x-kubernetes-validations:
                    - message: name form or json, not both
                      rule: "!(has(self.form) && has(self.json))"
                  sts:
                    description: AssumeRole, as AWS and MinIO offer it.
                    nullable: true
                    properties:
                      duration:
                        description: "How long each credential is to last, such as `1h`. Absent: the service decides."
                        nullable: true
                        pattern: ^([0-9]{1,5}[hms]){1,3}$
                        type: string
                      endpoint:
                        description: The service's URL, such as `https://sts.eu-west-1.amazonaws.com`.
                        pattern: ^https?://[^\s@/?#]+(/[A-Za-z0-9._~-]+)*/?$
                        type: string
                      externalId:
                        description: The role's external id, if it has one.
                        nullable: true
                        type: string
                      region:
                        description: "The region to sign for. Absent: us-east-1."
                        nullable: true
                        pattern: ^[A-Za-z0-9_-]+$
                        type: string
                      roleArn:
                        description: The role. MinIO needs none.
                        nullable: true
                        type: string
                      secretRef:
                        description: >-
                          A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and perhaps
                          AWS_SESSION_TOKEN.
                        properties:
                          name:
                            description: A Secret in this namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                            type: string
                        required:
                        - name
                        type: object
                    required:
                    - endpoint
                    - secretRef
                    type: object
                type: object
                x-kubernetes-validations:
                - message: name either sts or http
                  rule: has(self.sts) != has(self.http)
              suspend:
                default: false
                description: Fetch nothing and start no Job.
                type: boolean
              target:
                description: Where they are stored.
                properties:
                  secretName:
                    description: |-
                      The Secret that gets AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN. It is made if
                      missing, keeps its other keys, and outlives this object.
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                required:
                - secretName
                type: object
            required:
            - source
            - target
            type: object
          status:
            description: The state of the credential.
            nullable: true
            properties:
              completedJobs:
                default: []
                description: The Jobs that have completed for the stored credential.
                items:
                  type: string
                type: array
              conditions:
                default: []
                description: "`Ready` is true when a valid credential is stored, nothing has failed since, and its Jobs have run."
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
              expiresAt:
                description: When it expires.
                format: date-time
                nullable: true
                type: string
              lastError:
                description: Why the last attempt or Job failed, until one succeeds.
                nullable: true
                type: string
              lastRotation:
                description: When the stored credential was fetched.
                format: date-time
                nullable: true
                type: string
              nextAttempt:
                description: When the next one will be fetched.
                format: date-time
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: CredentialRotation
        type: object
    served: true
    storage: true
    subresources:
      status: {}
