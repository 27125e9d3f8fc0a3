# The controller may patch Nodes only for three annotations. RBAC cannot say that, so this policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mountwright-controller-nodes
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: from-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:mountwright-controller'
  variables:
    - name: ours
      expression: >-
        ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt', 'mountwright.dev/holds-data']
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.spec == oldObject.spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && variables.before.all(key, key in variables.ours || key in variables.after)
        && variables.after.all(key, key in variables.ours || (key in variables.before && variables.before[key] == variables.after[key]))
      reason: Forbidden
      message: the controller may change only the annotations that keep autoscalers from a node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mountwright-controller-nodes
  labels: {{- include "mountwright.labels" . | nindent 4 }}
spec:
  policyName: mountwright-controller-nodes
  validationActions: [Deny]
