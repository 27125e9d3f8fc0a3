{{- $bundles := include "mountwright.bundles" . | fromJson }}
{{- $createsDefinitions := include "mountwright.unlessOff" (.Values.snapshots).createDefinitions }}
{{- $createsClass := include "mountwright.unlessOff" (.Values.snapshots).createClass }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mountwright-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mountwright-controller
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  # Find the claims that wait, and steer the scheduler by them. Keep one while its snapshot is taken.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  # Show a claim's health and growth, and give it its new capacity.
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  # Make volumes, keep their finalizer, confirm a release before erasing, and remove them after.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  # Match nodes and namespaces against pools' selectors. Pods show which claims belong together,
  # which remote filesystems a node needs, and which agents and helpers run.
  - apiGroups: [""]
    resources: [nodes, namespaces, pods]
    verbs: [list, watch]
  # Stop the pods of a move that asks for that, within their disruption budgets.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  # Let a claim move into a class, and grow there, only as far as its namespace's quota allows.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  # Keep autoscalers from nodes that hold data. The policy in nodes.yaml allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # Tell users what became of a claim or a volume.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Find the paths in their annotations, for a NodeDirectory, and the claims that must move together.
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list, watch]
  # Read a claim's parameters, and keep profiles' classes.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch, create, patch]
  # See that a profile's driver has registered on a node.
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  # Keep a finalizer on a profile while volumes use its driver.
  - apiGroups: [mountwright.dev]
    resources: [storageclassprofiles]
    verbs: [patch]
  {{- if $bundles }}
  # Notice another installation of a bundle's driver.
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [list, watch]
  # Install and remove the bundles' own.
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    resourceNames:
      {{- range $bundles }}
      - {{ .class.provisioner | quote }}
      {{- end }}
    verbs: [create, patch, delete]
  {{- end }}
  {{- $kinds := list }}
  {{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
  {{- $kinds = append $kinds (base $path | trimSuffix ".yaml") }}
  {{- end }}
  # Watch each of our kinds.
  - apiGroups: [mountwright.dev]
    resources: [{{ join ", " $kinds }}]
    verbs: [list, watch]
  # Report on those that users write. The agents report on the others.
  - apiGroups: [mountwright.dev]
    resources:
      {{- range without $kinds "storagenodes" "localvolumes" "localsnapshots" "storedbackups" }}
      - {{ . }}/status
      {{- end }}
    verbs: [patch]
  {{- if .Values.shares.podLabel.enabled }}
  # Turn a pod's label into shares.
  - apiGroups: [mountwright.dev]
    resources: [nfsshares]
    verbs: [create, patch, delete]
  {{- end }}
  # Tell the agents what their nodes are to have.
  - apiGroups: [mountwright.dev]
    resources: [storagenodes]
    verbs: [create, patch, delete]
  - apiGroups: [mountwright.dev]
    resources: [localvolumes, localsnapshots, volumereplacements]
    verbs: [get, create, patch, delete]
  # Have restic run, and take a schedule's backups.
  - apiGroups: [mountwright.dev]
    resources: [backupjobs, volumebackups]
    verbs: [create, delete]
  # Mark the backups that are to be erased.
  - apiGroups: [mountwright.dev]
    resources: [storedbackups]
    verbs: [patch]
  # Do the snapshotter's work, and the snapshot-controller's where none runs. Schedules make and delete snapshots.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotcontents]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots/status, volumesnapshotcontents/status]
    verbs: [patch]
  # Read a snapshot's parameters{{ if $createsClass }}, and make our own class{{ end }}.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, watch{{ if $createsClass }}, create{{ end }}]
  # Tell a deleted snapshot from a deleted CRD{{ if $createsDefinitions }}, and apply these CRDs if they are missing{{ end }}.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - volumesnapshotclasses.snapshot.storage.k8s.io
      - volumesnapshotcontents.snapshot.storage.k8s.io
      - volumesnapshots.snapshot.storage.k8s.io
    verbs: [get{{ if $createsDefinitions }}, create, patch{{ end }}]
  # Notice that one of our CRDs was deleted.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  # Apply our own CRDs, which Helm never upgrades.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      {{- range $kinds }}
      - {{ . }}.mountwright.dev
      {{- end }}
    verbs: [create, patch]
  {{- if .Values.defaultPool.byController }}
  # Make the default pool.
  - apiGroups: [mountwright.dev]
    resources: [storagepools]
    verbs: [create]
  {{- end }}
  {{- if .Values.replace.localLvm.enabled }}
  # Follow local-lvm-provisioner's ConfigMap. A Role would fail the install if its namespace is gone.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Values.replace.localLvm.configMap | quote }}]
    verbs: [list, watch]
  # Write the pool that stands for it. RBAC cannot limit a plain create by name.
  - apiGroups: [mountwright.dev]
    resources: [storagepools]
    verbs: [create]
  - apiGroups: [mountwright.dev]
    resources: [storagepools]
    resourceNames: [local-lvm]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mountwright-controller
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountwright-controller}
subjects:
  - {kind: ServiceAccount, name: mountwright-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mountwright-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  # Elect one leader. RBAC cannot limit a plain create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [mountwright-controller]
    verbs: [get, patch]
  # Start and stop the helpers that run FUSE clients, NFS servers, transfers and restic, and tell them of a new Secret.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  # Keep a filesystem's settings while pods have it mounted, for its helpers.
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, watch, create, delete]
  # Buy and store credentials, and notice when a client's Secret changes. Give each transfer its keys.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  # Let a helper mount the volume that is being imported.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, delete]
  # Run the Jobs that follow a rotation, from their templates.
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  # Give each NFS server an address that outlives its pod.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  {{- if $bundles }}
  # Install, watch and remove the bundles' workloads.
  - apiGroups: [apps]
    resources: [daemonsets, deployments]
    verbs: [list, watch, create, patch, delete]
  {{- end }}
  # Tell the scheduler how much room each node has.
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mountwright-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mountwright-controller}
subjects:
  - {kind: ServiceAccount, name: mountwright-controller, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mountwright-heartbeats
  namespace: kube-node-lease
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  # Tell a claim that its node has fallen silent, before Kubernetes calls that not Ready.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mountwright-heartbeats
  namespace: kube-node-lease
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mountwright-heartbeats}
subjects:
  - {kind: ServiceAccount, name: mountwright-controller, namespace: {{ .Release.Namespace }}}
