apiVersion: v2
name: mountwright
description: Storage for Kubernetes on your own machines
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [storage, csi, local-volumes]
