apiVersion: v1
kind: ServiceAccount
metadata:
  name: mountwright-backup
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mountwright-backup
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  # Read the helper's own job and its repository, and see which backups are still under way.
  - apiGroups: [mountwright.dev]
    resources: [backupjobs, backuprepositories]
    verbs: [get, list]
  # Report on that job.
  - apiGroups: [mountwright.dev]
    resources: [backupjobs/status]
    verbs: [patch]
  # Say what the repository holds.
  - apiGroups: [mountwright.dev]
    resources: [storedbackups]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mountwright-backup
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountwright-backup}
subjects:
  - {kind: ServiceAccount, name: mountwright-backup, namespace: {{ .Release.Namespace }}}
