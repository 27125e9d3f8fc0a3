# Alibaba Cloud block storage. Its flags, variables and image tags are those of alibaba-cloud-csi-driver 1.36.
class:
  provisioner: diskplugin.csi.alibabacloud.com
  # A disk is made in its first pod's zone.
  volumeBindingMode: WaitForFirstConsumer
  allowVolumeExpansion: true

secretKeys: [ACCESS_KEY_ID, ACCESS_KEY_SECRET]

options:
  # Empty: the node's metadata service is asked.
  regionId: {}
  # Empty: as many as the instance's type takes.
  maxVolumesPerNode: {positiveInteger: true}

accounts:
  node:
    clusterRules:
      # The driver reads its optional settings from kube-system.
      - {apiGroups: [""], resources: [configmaps], resourceNames: [csi-plugin, ack-cluster-profile], verbs: [get]}
      # Report on claims and volumes.
      - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
      # Find whose volume it mounts, for its Events and metrics.
      - {apiGroups: [""], resources: [pods, persistentvolumes, persistentvolumeclaims], verbs: [get, list, watch]}
      # Label its node with the disk types that it takes, and count the disks that are attached.
      - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
      - {apiGroups: [storage.k8s.io], resources: [csinodes, volumeattachments], verbs: [get, list, watch]}
  controller:
    clusterRules:
      # The driver reads its optional settings from kube-system.
      - {apiGroups: [""], resources: [configmaps], resourceNames: [csi-plugin, ack-cluster-profile], verbs: [get]}
      # Report on claims and volumes.
      - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
      # Make, grow and delete volumes for claims.
      - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, update, patch, delete]}
      - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
      - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
      # Read classes, and where nodes are.
      - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
      - {apiGroups: [storage.k8s.io], resources: [storageclasses, volumeattributesclasses, csinodes], verbs: [get, list, watch]}
      # Attach disks to nodes.
      - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
      - {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
    rules:
      # Each sidecar elects a leader.
      - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}

objects:
  - apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: diskplugin.csi.alibabacloud.com}
    spec: {attachRequired: true, podInfoOnMount: true}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: mountwright-aliyun-disk-node}
    spec:
      selector: {matchLabels: {app.kubernetes.io/name: aliyun-disk-node}}
      template:
        metadata:
          labels: {app.kubernetes.io/name: aliyun-disk-node}
          # New keys roll out.
          annotations: {mountwright.dev/secret: "${SECRET_VERSION}"}
        spec:
          serviceAccountName: mountwright-aliyun-disk-node
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-node-critical
          tolerations: [{operator: Exists}]
          hostNetwork: true
          hostPID: true
          hostIPC: true
          containers:
            - name: plugin
              image: ${IMAGE_REPOSITORY}/csi-plugin:v1.36.2
              args: [--driver=disk, "--endpoint=unix://csi/csi.sock", --run-node-service=true, --run-controller-service=false]
              envFrom: [{secretRef: {name: "${SECRET_NAME}"}}]
              env:
                - {name: KUBE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: ALIBABA_CLOUD_NETWORK_TYPE, value: vpc}
                - {name: REGION_ID, value: "${regionId}"}
                - {name: SERVICE_PORT, value: "11260"}
                - {name: KUBELET_ROOT_DIR, value: "${KUBELET_DIR}"}
                - {name: MAX_VOLUMES_PERNODE, value: "${maxVolumesPerNode}"}
              readinessProbe: {httpGet: {path: /healthz, port: 11260}, periodSeconds: 5, timeoutSeconds: 5}
              resources: {requests: {cpu: 50m, memory: 128Mi}}
              securityContext: {privileged: true}
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: kubelet, mountPath: "${KUBELET_DIR}", mountPropagation: Bidirectional}
                - {name: dev, mountPath: /dev, mountPropagation: HostToContainer}
                - {name: etc, mountPath: /host/etc}
                - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - name: registrar
              image: ${IMAGE_REPOSITORY}/csi-node-driver-registrar:v2.17.0-aliyun
              args:
                - --csi-address=/csi/csi.sock
                - --kubelet-registration-path=${KUBELET_DIR}/csi-plugins/diskplugin.csi.alibabacloud.com/csi.sock
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: registry, mountPath: /registration}
          volumes:
            - {name: socket, hostPath: {path: "${KUBELET_DIR}/csi-plugins/diskplugin.csi.alibabacloud.com", type: DirectoryOrCreate}}
            - {name: registry, hostPath: {path: "${KUBELET_DIR}/plugins_registry", type: Directory}}
            - {name: kubelet, hostPath: {path: "${KUBELET_DIR}", type: Directory}}
            - {name: dev, hostPath: {path: /dev, type: Directory}}
            - {name: etc, hostPath: {path: /etc, type: Directory}}
            - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: mountwright-aliyun-disk-controller}
    spec:
      replicas: 1
      selector: {matchLabels: {app.kubernetes.io/name: aliyun-disk-controller}}
      template:
        metadata:
          labels: {app.kubernetes.io/name: aliyun-disk-controller}
          # New keys roll out.
          annotations: {mountwright.dev/secret: "${SECRET_VERSION}"}
        spec:
          serviceAccountName: mountwright-aliyun-disk-controller
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-cluster-critical
          tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
          securityContext: {runAsNonRoot: true, runAsUser: 65532}
          containers:
            - name: plugin
              image: ${IMAGE_REPOSITORY}/csi-plugin:v1.36.2
              args: [--driver=disk, "--endpoint=unix://csi/csi.sock", --run-node-service=false, --run-controller-service=true]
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
                --volume-name-prefix=disk, --default-fstype=ext4, --strict-topology, --extra-create-metadata]
              volumeMounts: [{name: socket, mountPath: /csi}]
            - name: attacher
              image: ${IMAGE_REPOSITORY}/csi-attacher:v4.12.0-aliyun
              args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=30s]
              volumeMounts: [{name: socket, mountPath: /csi}]
            - name: resizer
              image: ${IMAGE_REPOSITORY}/csi-resizer:v2.1.1-aliyun
              args: [--csi-address=/csi/csi.sock, --leader-election, --handle-volume-inuse-error=false]
              volumeMounts: [{name: socket, mountPath: /csi}]
          volumes: [{name: socket, emptyDir: {}}]
