# Alibaba Cloud NAS. Its flags, variables and image tags are those of alibaba-cloud-csi-driver 1.36.
class:
  provisioner: nasplugin.csi.alibabacloud.com
  volumeBindingMode: Immediate
  mountOptions: ["nolock,tcp,noresvport", vers=4, minorversion=0, rsize=1048576, wsize=1048576, timeo=600, retrans=2, hard]
  allowVolumeExpansion: true

secretKeys: [ACCESS_KEY_ID, ACCESS_KEY_SECRET]

options:
  # Empty: the node's metadata service is asked.
  regionId: {}

accounts:
  node:
    clusterRules:
      # The driver reads its optional settings from kube-system.
      - {apiGroups: [""], resources: [configmaps], resourceNames: [csi-plugin, ack-cluster-profile], verbs: [get]}
      # Report on claims and volumes.
      - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
      # A volume may name one of these in place of a server.
      - {apiGroups: [storage.alibabacloud.com], resources: [containernetworkfilesystems], verbs: [get, list, watch]}
      # Find whose volume it mounts, for its Events and metrics.
      - {apiGroups: [""], resources: [pods, persistentvolumes, persistentvolumeclaims], verbs: [get, list, watch]}
      # Read its node's labels.
      - {apiGroups: [""], resources: [nodes], verbs: [get]}
  controller:
    clusterRules:
      # The driver reads its optional settings from kube-system.
      - {apiGroups: [""], resources: [configmaps], resourceNames: [csi-plugin, ack-cluster-profile], verbs: [get]}
      # Report on claims and volumes.
      - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
      # A volume may name one of these in place of a server.
      - {apiGroups: [storage.alibabacloud.com], resources: [containernetworkfilesystems], verbs: [get, list, watch]}
      # Make, grow and delete volumes for claims.
      - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, update, patch, delete]}
      - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
      - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
      # Read classes, and where nodes are.
      - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
      - {apiGroups: [storage.k8s.io], resources: [storageclasses, volumeattributesclasses, csinodes], verbs: [get, list, watch]}
    rules:
      # Each sidecar elects a leader.
      - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}

objects:
  - apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: nasplugin.csi.alibabacloud.com}
    spec: {attachRequired: false, podInfoOnMount: true}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: mountwright-aliyun-nas-node}
    spec:
      selector: {matchLabels: {app.kubernetes.io/name: aliyun-nas-node}}
      template:
        metadata:
          labels: {app.kubernetes.io/name: aliyun-nas-node}
          # New keys roll out.
          annotations: {mountwright.dev/secret: "${SECRET_VERSION}"}
        spec:
          serviceAccountName: mountwright-aliyun-nas-node
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-node-critical
          tolerations: [{operator: Exists}]
          hostNetwork: true
          hostPID: true
          hostIPC: true
          containers:
            - name: plugin
              image: ${IMAGE_REPOSITORY}/csi-plugin:v1.36.2
              args: [--driver=nas, "--endpoint=unix://csi/csi.sock", --run-node-service=true, --run-controller-service=false]
              envFrom: [{secretRef: {name: "${SECRET_NAME}"}}]
              env:
                - {name: KUBE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: ALIBABA_CLOUD_NETWORK_TYPE, value: vpc}
                - {name: REGION_ID, value: "${regionId}"}
                - {name: SERVICE_PORT, value: "11262"}
                - {name: KUBELET_ROOT_DIR, value: "${KUBELET_DIR}"}
              readinessProbe: {httpGet: {path: /healthz, port: 11262}, periodSeconds: 5, timeoutSeconds: 5}
              resources: {requests: {cpu: 50m, memory: 128Mi}}
              securityContext: {privileged: true}
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: kubelet, mountPath: "${KUBELET_DIR}", mountPropagation: Bidirectional}
                - {name: dev, mountPath: /dev, mountPropagation: HostToContainer}
                - {name: etc, mountPath: /host/etc}
            - name: registrar
              image: ${IMAGE_REPOSITORY}/csi-node-driver-registrar:v2.17.0-aliyun
              args:
                - --csi-address=/csi/csi.sock
                - --kubelet-registration-path=${KUBELET_DIR}/csi-plugins/nasplugin.csi.alibabacloud.com/csi.sock
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: registry, mountPath: /registration}
          volumes:
            - {name: socket, hostPath: {path: "${KUBELET_DIR}/csi-plugins/nasplugin.csi.alibabacloud.com", type: DirectoryOrCreate}}
            - {name: registry, hostPath: {path: "${KUBELET_DIR}/plugins_registry", type: Directory}}
            - {name: kubelet, hostPath: {path: "${KUBELET_DIR}", type: Directory}}
            - {name: dev, hostPath: {path: /dev, type: Directory}}
            - {name: etc, hostPath: {path: /etc, type: Directory}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: mountwright-aliyun-nas-controller}
    spec:
      replicas: 1
      selector: {matchLabels: {app.kubernetes.io/name: aliyun-nas-controller}}
      template:
        metadata:
          labels: {app.kubernetes.io/name: aliyun-nas-controller}
          # New keys roll out.
          annotations: {mountwright.dev/secret: "${SECRET_VERSION}"}
        spec:
          serviceAccountName: mountwright-aliyun-nas-controller
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-cluster-critical
          tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
          securityContext: {runAsNonRoot: true, runAsUser: 65532}
          containers:
            - name: plugin
              image: ${IMAGE_REPOSITORY}/csi-plugin:v1.36.2
              args: [--driver=nas, "--endpoint=unix://csi/csi.sock", --run-node-service=false, --run-controller-service=true]
              envFrom: [{secretRef: {name: "${SECRET_NAME}"}}]
              env:
                - {name: KUBE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: ALIBABA_CLOUD_NETWORK_TYPE, value: vpc}
                - {name: REGION_ID, value: "${regionId}"}
                - {name: SERVICE_PORT, value: "11270"}
              readinessProbe: {httpGet: {path: /healthz, port: 11270}, periodSeconds: 5, timeoutSeconds: 5}
              resources: {requests: {cpu: 50m, memory: 128Mi}}
              volumeMounts: [{name: socket, mountPath: /csi}]
            - name: provisioner
              image: ${IMAGE_REPOSITORY}/csi-provisioner:v6.2.1-aliyun
              args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=150s,
                --volume-name-prefix=nas, --default-fstype=nfs]
              volumeMounts: [{name: socket, mountPath: /csi}]
            - name: resizer
              image: ${IMAGE_REPOSITORY}/csi-resizer:v2.1.1-aliyun
              args: [--csi-address=/csi/csi.sock, --leader-election, --handle-volume-inuse-error=false]
              volumeMounts: [{name: socket, mountPath: /csi}]
          volumes: [{name: socket, emptyDir: {}}]
