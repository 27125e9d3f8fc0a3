# Rotates the S3 credential of the Olares platform. Olares's token service issues each new credential in
# exchange for the current one, so only one program may do the rotation. Stop Olares's osnode-init first.
# The CronJob juicefs-config is in juicefs.yaml. See docs/credentials.md.
apiVersion: mountwright.dev/v1alpha1
kind: CredentialRotation
metadata:
  name: olares
  namespace: mountwright
spec:
  source:
    http:
      url: https://api.olares.com/space/v1/resource/stsToken/setup
      form:
        clusterId: $(CLUSTER_ID)
        ak: $(AWS_ACCESS_KEY_ID)
        sk: $(AWS_SECRET_ACCESS_KEY)
        st: $(AWS_SESSION_TOKEN)
        bucket: YOUR-BUCKET
        bucketPrefix: $(CLUSTER_ID)
        durationSeconds: "43200"
      response:
        success: {field: code, equals: "200"}
        message: message
        accessKeyId: data.ak
        secretAccessKey: data.sk
        sessionToken: data.st
        # The reply has data.expiration, but its format is not documented, so the lifetime is stated here.
        lifetime: 12h
  target: {secretName: olares-keys}
  after:
    - cronJobName: olares-annotate
    - cronJobName: juicefs-config
---
# Copies the first credential from Olares's terminus object into the target Secret. The rotation waits
# for that credential.
apiVersion: batch/v1
kind: Job
metadata:
  name: olares-seed
  namespace: mountwright
spec:
  template:
    spec:
      serviceAccountName: olares
      restartPolicy: OnFailure
      containers:
        - name: seed
          # Any image with sh and kubectl.
          image: registry.example/kubectl
          command:
            - sh
            - -ec
            - |
              # A Secret that exists is further along the chain.
              [ -z "$(kubectl -n mountwright get secret olares-keys --ignore-not-found -o name)" ] || exit 0
              kubectl get terminus terminus -o go-template='{
                "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "olares-keys"}, "stringData": {
                  "CLUSTER_ID": {{index .metadata.labels "bytetrade.io/cluster-id" | printf "%q"}},
                  "AWS_ACCESS_KEY_ID": {{index .metadata.annotations "bytetrade.io/s3-ak" | printf "%q"}},
                  "AWS_SECRET_ACCESS_KEY": {{index .metadata.annotations "bytetrade.io/s3-sk" | printf "%q"}},
                  "AWS_SESSION_TOKEN": {{index .metadata.annotations "bytetrade.io/s3-sts" | printf "%q"}}}}' |
                kubectl -n mountwright create -f -
---
# Writes each new credential back to the terminus object's annotations, in plain text, because Olares's
# other components read it there.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: olares-annotate
  namespace: mountwright
spec:
  suspend: true
  schedule: "@yearly"
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: olares
          restartPolicy: Never
          containers:
            - name: annotate
              image: registry.example/kubectl
              command:
                - sh
                - -ec
                - |
                  kubectl -n mountwright get secret olares-keys -o go-template='{"metadata": {"annotations": {
                    "bytetrade.io/s3-ak": {{.data.AWS_ACCESS_KEY_ID | base64decode | printf "%q"}},
                    "bytetrade.io/s3-sk": {{.data.AWS_SECRET_ACCESS_KEY | base64decode | printf "%q"}},
                    "bytetrade.io/s3-sts": {{.data.AWS_SESSION_TOKEN | base64decode | printf "%q"}}}}}' |
                    kubectl patch terminus terminus --type=merge --patch-file=/dev/stdin
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: olares
  namespace: mountwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mountwright-olares
rules:
  - {apiGroups: [sys.bytetrade.io], resources: [terminus], resourceNames: [terminus], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mountwright-olares
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountwright-olares}
subjects:
  - {kind: ServiceAccount, name: olares, namespace: mountwright}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: olares
  namespace: mountwright
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [olares-keys], verbs: [get]}
  # RBAC cannot restrict `create` to one resource name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: olares
  namespace: mountwright
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: olares}
subjects:
  - {kind: ServiceAccount, name: olares, namespace: mountwright}
