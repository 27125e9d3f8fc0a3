{{- $bundles := include "mountwright.bundles" . | fromJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mountwright-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: mountwright
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "mountwright.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
      annotations:
        # The controller reads its bundles once.
        mountwright.dev/bundles: {{ toJson $bundles | sha256sum | quote }}
        {{- with .Values.controller.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: mountwright-controller
      enableServiceLinks: false
      # It stops at once, unless it holds a credential that it has not been able to store.
      terminationGracePeriodSeconds: 600
      {{- include "mountwright.placement" (list . .Values.controller) | nindent 6 }}
      # A standby is of use only on another node. Unlike anti-affinity, this lets both run where there is only one.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: mountwright
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          {{- include "mountwright.image" . | nindent 10 }}
          args:
            - controller
            - --log-level={{ .Values.logLevel }}
            {{- if eq (.Values.logFormat | default "text") "json" }}
            - --log-format=json
            {{- end }}
            - --health-address=[::]:8080
            - --departed-node-grace={{ .Values.controller.departedNodeGrace }}
            - {{ printf "--kubelet-dir=%s" (include "mountwright.kubeletDir" .) | quote }}
            {{- if .Values.healing.otherDrivers }}
            - --heal-other-drivers
            {{- end }}
            - {{ printf "--image=%s" (include "mountwright.imageName" .) | quote }}
            {{- $container := dict "name" "client" "imagePullPolicy" .Values.image.pullPolicy "resources" .Values.shares.resources }}
            {{- $server := dict "spec" (dict "containers" (list $container) "imagePullSecrets" .Values.image.pullSecrets) }}
            - {{ printf "--nfs-pod-template=%s" (toJson $server) | quote }}
            {{- /* With --reuse-values from a release that had no backups, Helm gives none of their defaults. */}}
            {{- $backups := .Values.backups | default (dict "resources" (dict "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "2Gi"))) }}
            {{- $restic := dict "name" "client" "imagePullPolicy" .Values.image.pullPolicy "resources" $backups.resources }}
            {{- $helper := dict "spec" (dict "containers" (list $restic) "imagePullSecrets" .Values.image.pullSecrets) }}
            - {{ printf "--backup-pod-template=%s" (toJson $helper) | quote }}
            - --backups-per-node={{ $backups.perNode | default 2 }}
            - --nfs-lease={{ .Values.shares.leaseSeconds }}
            - {{ printf "--share-namespaces=%s" (toJson .Values.shares.allowedNamespaces) | quote }}
            {{- range .Values.shares.ovnJoinSubnets }}
            - {{ printf "--ovn-join-subnet=%s" . | quote }}
            {{- end }}
            {{- if include "mountwright.unlessOff" .Values.protectNodes }}
            - --protect-nodes
            {{- end }}
            {{- if .Values.shares.podLabel.enabled }}
            {{- range .Values.shares.podLabel.clients }}
            - {{ printf "--pod-label-client=%s" . | quote }}
            {{- else }}
            {{- fail "shares.podLabel.enabled needs shares.podLabel.clients, such as [192.0.2.0/24]" }}
            {{- end }}
            {{- end }}
            {{- if and .Values.defaultPool.enabled .Values.defaultPool.byController }}
            - {{ printf "--default-pool=%s" (include "mountwright.defaultPool" . | fromYaml | toJson) | quote }}
            {{- end }}
            {{- if include "mountwright.unlessOff" (.Values.snapshots).createDefinitions }}
            - --create-snapshot-definitions
            {{- end }}
            {{- if include "mountwright.unlessOff" (.Values.snapshots).createClass }}
            - --create-snapshot-class
            {{- end }}
            {{- if $bundles }}
            - --bundles=/bundles
            {{- end }}
            {{- with .Values.replace.localLvm }}
            {{- if .enabled }}
            - --replace-local-lvm
            - --local-lvm-provisioner={{ .provisioner }}
            - --local-lvm-namespace={{ .namespace }}
            - --local-lvm-config-map={{ .configMap }}
            {{- end }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      {{- if $bundles }}
          volumeMounts:
            - {name: bundles, mountPath: /bundles, readOnly: true}
      volumes:
        - {name: bundles, configMap: {name: mountwright-bundles}}
      {{- end }}
