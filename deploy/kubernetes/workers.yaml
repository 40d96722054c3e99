# Where workers run, and all that a daemon may do there. The namespace is theirs alone, because
# whoever may create a pod in one can read its Secrets and volumes.
apiVersion: v1
kind: Namespace
metadata:
  name: midwatch-workers
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: midwatch
  namespace: midwatch-workers
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, delete]
  # A WebSocket is a `get`, and from Kubernetes 1.35 a `create` as well.
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
