apiVersion: v1
kind: ServiceAccount
metadata:
  name: mountwright-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mountwright-agent
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  # Watch this node's objects, and confirm a volume's or a snapshot's state before erasing it.
  - apiGroups: [mountwright.dev]
    resources: [storagenodes, localvolumes, localsnapshots, backupjobs]
    verbs: [get, list, watch]
  # Tell a pod that its mounts were repaired.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Report on them. RBAC cannot say "of its own node", so the policy below does.
  - apiGroups: [mountwright.dev]
    resources: [storagenodes/status, localvolumes/status, localsnapshots/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mountwright-agent
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountwright-agent}
subjects:
  - {kind: ServiceAccount, name: mountwright-agent, namespace: {{ .Release.Namespace }}}
---
# The API server writes the node's name into the token of each pod. A token without one gets nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mountwright-agent-own-node
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [mountwright.dev]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [storagenodes/status, localvolumes/status, localsnapshots/status]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:mountwright-agent'
  variables:
    - name: owner
      expression: "request.resource.resource == 'storagenodes' ? request.name : string(dyn(oldObject).spec.node)"
  validations:
    - expression: variables.owner in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      reason: Forbidden
      messageExpression: "'an agent may only report on its own node, and this object belongs to ' + variables.owner"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mountwright-agent-own-node
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  policyName: mountwright-agent-own-node
  validationActions: [Deny]
