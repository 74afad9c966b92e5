# Lets every token with the scope "view" read the pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tokend-view}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tokend-view}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tokend-view}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "tokend:view"}
