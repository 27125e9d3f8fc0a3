# Each value has a comment, from which docs/chart.md is generated.

image:
  # Where your nodes can pull the image.
  repository: mountwright
  # Empty: the chart's appVersion.
  tag: ""
  # For Mountwright's own pods, including the NFS servers.
  pullPolicy: IfNotPresent
  # Secrets in the release's namespace, each as `name: NAME`.
  pullSecrets: []

# k3s, rke2, k0s, microk8s, talos or openshift. Empty: any other, such as kubeadm's.
distribution: ""
# Kubelet's `--root-dir`, spelt exactly as kubelet has it. Empty: the distribution's usual one.
kubeletDir: ""
# Make a ResourceQuota that admits critical pods in the release's namespace, which GKE requires. It limits nothing.
criticalPodsQuota: true
# Annotate the nodes that hold volumes, so that the cluster autoscaler and Karpenter do not remove them.
protectNodes: true

# error, warn, info, debug or trace.
logLevel: info
# text or json.
logFormat: text

defaultPool:
  # Make the StoragePool `default`: a file pool on every node.
  enabled: true
  # The default pool's directory.
  path: /var/lib/mountwright/pools/default
  # Space that volumes leave free: a size, or a share of the filesystem.
  # Empty: enough to stay clear of kubelet's eviction.
  reserve: ""
  # The most that volumes on one node may add up to. Empty: no limit.
  limit: ""
  # Have the controller create the default pool when it starts, if the pool is missing. Use this where
  # CRDs and their objects are applied in one step, as with `helm template | kubectl apply`.
  byController: false

defaultClass:
  # Make the StorageClass `mountwright`, on the default pool.
  enabled: true
  # Serve claims that name no class.
  clusterDefault: false
  # Kubernetes lets no class change this; delete the class before you upgrade with another value.
  reclaimPolicy: Delete

snapshots:
  # Have the controller make Kubernetes' snapshot CRDs if the cluster lacks them. No release owns or removes them.
  createDefinitions: true
  # Have the controller make the VolumeSnapshotClass `mountwright` if it is missing.
  createClass: true

backups:
  # How many backups each node runs at once. It also runs as many restores.
  perNode: 2
  # Of each pod that runs restic, as in a container's spec. Its need grows with the repository.
  resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 2Gi}}

controller:
  # One leads, and the others stand by on other nodes.
  replicas: 2
  # How long a released volume waits for its deleted Node before its objects are dropped.
  departedNodeGrace: 1h
  # As in a pod's spec.
  priorityClassName: system-cluster-critical
  # As in a container's spec.
  resources: {requests: {cpu: 10m, memory: 32Mi}}
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec. By default a replica leaves a node 10 s after that is found to be down.
  tolerations: [{key: node.kubernetes.io/not-ready, effect: NoExecute, tolerationSeconds: 10}, {key: node.kubernetes.io/unreachable, effect: NoExecute, tolerationSeconds: 10}]
  # As in a pod's spec.
  affinity: {}
  # More variables, as in a container's spec: for example HTTPS_PROXY and NO_PROXY.
  env: []
  # Annotations for the controller's pods.
  podAnnotations: {}

agent:
  # Probes are served on this port of each node's loopback address.
  healthPort: 9847
  # As in a pod's spec.
  priorityClassName: system-node-critical
  # As in a container's spec.
  resources: {requests: {cpu: 10m, memory: 32Mi}}
  # The default pool follows this. Keep your own pools off the nodes that it leaves out.
  nodeSelector: {}
  # Tainted nodes have volumes too.
  tolerations: [{operator: Exists}]
  # Annotations for the agent's pods.
  podAnnotations: {}

metrics:
  podMonitor:
    # Have the Prometheus Operator scrape the controller.
    enabled: false
    # The labels by which your Prometheus selects the PodMonitor.
    labels: {}
  alerts:
    # Make a PrometheusRule from monitoring/alerts.yaml.
    enabled: false
    # The labels by which your Prometheus selects the PrometheusRule.
    labels: {}
  dashboard:
    # Make a ConfigMap with monitoring/dashboard.json, for Grafana's sidecar.
    enabled: false
    # The labels by which the sidecar selects the ConfigMap.
    labels: {grafana_dashboard: "1"}

healing:
  # Other vendors' CSI drivers whose pods are rebound once the driver's own mount is alive again.
  otherDrivers: []

shares:
  # A label selector for the namespaces whose NFSShares are served. {} is all.
  allowedNamespaces: {}
  # An NFS client that is cut off for longer loses its locks. A restart of its server stalls it for
  # up to about this long.
  leaseSeconds: 12
  # For each NFS server. With requests, a server is not a critical pod: see docs/operations.md.
  resources: {}
  # Under OVN-Kubernetes, its join subnets. Empty: 100.64.0.0/16 and fd98::/64.
  ovnJoinSubnets: []
  podLabel:
    # Share the volumes that a pod's label NFSShare names, as k8s-nfs did: see docs/shares.md.
    enabled: false
    # The addresses and networks that may mount them.
    clients: []

profiles:
  # The drivers that a StorageClassProfile may install: aliyun-disk, aliyun-nas, or one of customBundles.
  # Each gets its RBAC here. nfs needs no entry.
  bundles: []
  # Your own bundles, by name: see docs/profiles.md.
  customBundles: {}

replace:
  localLvm:
    # Replace local-lvm-provisioner, which you must stop first: see docs/local-lvm.md.
    enabled: false
    # The provisioner in its storage classes.
    provisioner: mein.io/local-lvm
    # The namespace of its ConfigMap.
    namespace: local-lvm-storage
    # The name of its ConfigMap.
    configMap: local-lvm-config
