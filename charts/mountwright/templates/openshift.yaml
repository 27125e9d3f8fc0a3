{{- if or (eq (include "mountwright.distribution" .) "openshift") (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mountwright-privileged
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mountwright-privileged
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mountwright-privileged}
subjects:
  - {kind: ServiceAccount, name: mountwright-agent, namespace: {{ .Release.Namespace }}}
  # A pod may use the constraints of whoever creates it, so this covers the helpers.
  - {kind: ServiceAccount, name: mountwright-controller, namespace: {{ .Release.Namespace }}}
  {{- range $name, $bundle := include "mountwright.bundles" . | fromJson }}
  {{- range $role, $_ := $bundle.accounts }}
  - {kind: ServiceAccount, name: {{ printf "mountwright-%s-%s" $name $role }}, namespace: {{ $.Release.Namespace }}}
  {{- end }}
  {{- end }}
{{- end }}
