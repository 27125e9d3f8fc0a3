{{- if .Values.defaultPool.enabled }}
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata:
  name: default
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  nodes:
    - selector:
        matchExpressions:
          - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
        {{- with .Values.agent.nodeSelector }}
        matchLabels: {{- toYaml . | nindent 10 }}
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
{{- if .Values.defaultClass.enabled }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: mountwright
  labels: {{- include "mountwright.labels" . | nindent 4 }}
  {{- if .Values.defaultClass.clusterDefault }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: csi.mountwright.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .Values.defaultClass.reclaimPolicy }}
parameters:
  pool: default
{{- end }}
