image:
  # Build the image from the Containerfile, and put it where your nodes can pull it.
  repository: mountwright
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Kubelet's --root-dir, spelt exactly as kubelet has it.
#   k0s:      /var/lib/k0s/kubelet
#   MicroK8s: /var/snap/microk8s/common/var/lib/kubelet
kubeletDir: /var/lib/kubelet

# error, warn, info, debug or trace.
logLevel: info

# The StoragePool `default`: a file pool on every node.
defaultPool:
  enabled: true
  path: /var/lib/mountwright/pools/default
  # Space that volumes leave free: a size, or a share of the filesystem.
  # Empty: enough to stay clear of kubelet's eviction.
  reserve: ""
  # The most that volumes on one node may add up to. Empty: no limit.
  limit: ""

# The StorageClass `mountwright`, on that pool.
defaultClass:
  enabled: true
  # Serve claims that name no class.
  clusterDefault: false
  # Kubernetes lets no class change this; delete the class before you upgrade with another value.
  reclaimPolicy: Delete

controller:
  # One leads, and the others stand by.
  replicas: 1
  # How long a released volume waits for its deleted Node before its objects are dropped.
  departedNodeGrace: 1h
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

agent:
  # Probes are served on this port of each node's loopback address.
  healthPort: 9847
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # The default pool follows this. Keep your own pools off the nodes that it leaves out.
  nodeSelector: {}
  # Tainted nodes have volumes too.
  tolerations:
    - operator: Exists
  podAnnotations: {}

healing:
  # Other vendors' CSI drivers whose pods are rebound once the driver's own mount is alive again.
  otherDrivers: []

shares:
  # A label selector for the namespaces whose NFSShares are served. {} is all.
  allowedNamespaces: {}
  # An NFS client that is cut off for longer loses its locks. A restart of its server stalls it for
  # up to about this long.
  leaseSeconds: 12
  # For each NFS server.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # Share the volumes that a pod's label NFSShare names, as k8s-nfs did: see docs/shares.md.
  podLabel:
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
  # Take local-lvm-provisioner's place. Stop it first: see docs/local-lvm.md.
  localLvm:
    enabled: false
    # The provisioner in its storage classes, and where its ConfigMap is.
    provisioner: mein.io/local-lvm
    namespace: local-lvm-storage
    configMap: local-lvm-config
