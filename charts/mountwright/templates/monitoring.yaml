{{- $metrics := .Values.metrics | default dict }}
{{- if dig "podMonitor" "enabled" false $metrics }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mountwright
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) (dig "podMonitor" "labels" (dict) $metrics) (include "mountwright.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mountwright
      app.kubernetes.io/component: controller
  podMetricsEndpoints:
    # The label node names the node that a figure is about, not the controller's.
    - {port: health, path: /metrics, honorLabels: true}
{{- end }}
{{- if dig "alerts" "enabled" false $metrics }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mountwright
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) (dig "alerts" "labels" (dict) $metrics) (include "mountwright.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if dig "dashboard" "enabled" false $metrics }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: mountwright-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) (dig "dashboard" "labels" (dict) $metrics) (include "mountwright.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  mountwright.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
