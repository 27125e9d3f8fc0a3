{{- $bundles := include "mountwright.bundles" . | fromJson }}
{{- if $bundles }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: mountwright-bundles
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
data:
  {{- range $name, $bundle := $bundles }}
  {{ $name }}.yaml: {{ omit $bundle "accounts" | toJson | quote }}
  {{- end }}
{{- end }}
{{- /* A driver's rights are fixed here, so the controller needs no power to grant any. */}}
{{- range $name, $bundle := $bundles }}
{{- range $role, $account := $bundle.accounts }}
{{- $full := printf "mountwright-%s-%s" $name $role }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $full }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "mountwright.labels" $ | nindent 4 }}
{{- range $kind, $rules := dict "ClusterRole" $account.clusterRules "Role" $account.rules }}
{{- if $rules }}
{{- $metadata := dict "name" $full "labels" (include "mountwright.labels" $ | fromYaml) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $.Release.Namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $full }}}
subjects:
  - {kind: ServiceAccount, name: {{ $full }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
