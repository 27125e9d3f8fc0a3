{{- if and .Values.defaultPool.enabled (not .Values.defaultPool.byController) }}
apiVersion: mountwright.dev/v1alpha1
kind: StoragePool
metadata:
  name: default
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec: {{- include "mountwright.defaultPool" . | nindent 2 }}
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
