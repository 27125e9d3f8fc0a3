{{/* Names are fixed, because a cluster has one driver of this name and so one release. */}}

{{- define "mountwright.labels" -}}
app.kubernetes.io/name: mountwright
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "mountwright.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "mountwright.image" -}}
image: {{ include "mountwright.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Where and how a component's pod runs. Takes the root and the component's values. */}}
{{- define "mountwright.placement" -}}
{{- $root := index . 0 }}{{ $component := index . 1 -}}
nodeSelector:
  {{- merge (dict) ($component.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- with $component.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with $component.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $component.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A size as text. Helm holds a plain number as a float, which it would print with an exponent. */}}
{{- define "mountwright.size" -}}
{{ kindIs "string" . | ternary . (int64 .) }}
{{- end }}

{{/* The enabled bundles by name, as JSON. nfs is built into the controller. */}}
{{- define "mountwright.bundles" -}}
{{- $bundles := dict }}
{{- range without .Values.profiles.bundles "nfs" }}
{{- $bundle := get $.Values.profiles.customBundles . | default ($.Files.Get (printf "bundles/%s.yaml" .) | fromYaml) }}
{{- if not $bundle.class }}
{{- fail (printf "profiles.bundles: %s is neither in the chart's bundles directory nor in profiles.customBundles, or has no class" .) }}
{{- end }}
{{- $_ := set $bundles . $bundle }}
{{- end }}
{{- toJson $bundles }}
{{- end }}

{{/* The spec of the StoragePool default. */}}
{{- define "mountwright.defaultPool" -}}
nodes:
  - selector:
      matchExpressions:
        - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
      {{- with .Values.agent.nodeSelector }}
      matchLabels: {{- toYaml . | nindent 8 }}
      {{- end }}
    file:
      path: {{ .Values.defaultPool.path | quote }}
      {{- with include "mountwright.size" .Values.defaultPool.reserve }}
      reserve: {{ . | quote }}
      {{- end }}
      {{- with include "mountwright.size" .Values.defaultPool.limit }}
      limit: {{ . | quote }}
      {{- end }}
{{- end }}

{{- define "mountwright.distribution" -}}
{{ .Values.distribution | default "" | lower }}
{{- end }}

{{- define "mountwright.kubeletDir" -}}
{{- $own := dict "k0s" "/var/lib/k0s/kubelet" "microk8s" "/var/snap/microk8s/common/var/lib/kubelet" -}}
{{ .Values.kubeletDir | default (get $own (include "mountwright.distribution" .)) | default "/var/lib/kubelet" | clean }}
{{- end }}

{{/* "true" unless the value is false. `helm upgrade --reuse-values` brings no value that is newer than the release. */}}
{{- define "mountwright.unlessOff" -}}
{{ if ne (toString .) "false" }}true{{ end }}
{{- end }}
