{{- $kubeletDir := include "mountwright.kubeletDir" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mountwright-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mountwright
      app.kubernetes.io/component: agent
  updateStrategy:
    # Mounted volumes do not need their agent. A node never runs two.
    rollingUpdate: {maxUnavailable: 25%, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "mountwright.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      {{- with .Values.agent.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: mountwright-agent
      enableServiceLinks: false
      # Pools are reached through the root of the node's first process. That shows the node's disks
      # as they are now, and keeps no copy of their mounts.
      hostPID: true
      # A kernel mount such as NFS keeps its mounter's network, which must outlive the agent.
      hostNetwork: true
      {{- include "mountwright.placement" (list . .Values.agent) | nindent 6 }}
      containers:
        - name: agent
          {{- include "mountwright.image" . | nindent 10 }}
          args:
            - agent
            - --log-level={{ .Values.logLevel }}
            {{- if eq (.Values.logFormat | default "text") "json" }}
            - --log-format=json
            {{- end }}
            - --health-address=127.0.0.1:{{ .Values.agent.healthPort }}
            - {{ printf "--kubelet-dir=%s" $kubeletDir | quote }}
            - --host-root=/proc/1/root
            {{- with include "mountwright.distribution" . }}
            - --distribution={{ . }}
            {{- end }}
            {{- range .Values.healing.otherDrivers }}
            - --heal-driver={{ . }}
            {{- end }}
          env:
            # Otherwise each of a burst's threads leaves a heap of its own behind.
            - {name: MALLOC_ARENA_MAX, value: "1"}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          startupProbe:
            httpGet: {path: /healthz, host: 127.0.0.1, port: {{ .Values.agent.healthPort }}}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, host: 127.0.0.1, port: {{ .Values.agent.healthPort }}}
            timeoutSeconds: 5
            # On a node that is only overloaded, a restart makes things worse.
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, host: 127.0.0.1, port: {{ .Values.agent.healthPort }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
          volumeMounts:
            # One mount for all of kubelet's directory: nested ones would double its mounts at each start.
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, mountPropagation: Bidirectional}
            # Loop devices and logical volumes appear after the container has started.
            - {name: dev, mountPath: /dev}
      volumes:
        # An agent that has the wrong directory must start all the same, to name the right one.
        - name: kubelet
          hostPath: {path: {{ $kubeletDir | quote }}, type: DirectoryOrCreate}
        - name: dev
          hostPath: {path: /dev, type: Directory}
