apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: mountwright-helper
  labels: {{- include "mountwright.labels" . | nindent 4 }}
value: 1000000000
preemptionPolicy: Never
description: For a helper pod that needs room on its node. Kubelet would kill other pods for one that is critical.
{{- if include "mountwright.unlessOff" .Values.criticalPodsQuota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: mountwright-critical-pods
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
