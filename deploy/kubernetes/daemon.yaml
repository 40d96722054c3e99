# The daemon, inside the cluster. Apply workers.yaml first, and set the image in both places below.
# It needs a Secret with its token:
#
#   openssl rand -hex 32 | tr -d '\n' >token
#   kubectl -n midwatch create secret generic midwatch --from-file=MIDWATCH_TOKEN=token
apiVersion: v1
kind: Namespace
metadata:
  name: midwatch
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: midwatch
  namespace: midwatch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: midwatch
  namespace: midwatch-workers
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: midwatch
subjects:
  - kind: ServiceAccount
    name: midwatch
    namespace: midwatch
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: midwatch
  namespace: midwatch
data:
  config.toml: |
    default_agent = "claude"
    default_backend = "kubernetes"

    [backends.kubernetes]
    image = "registry.example/midwatch-worker:1"
    namespace = "midwatch-workers"
    env = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"]
---
# The home. Its key is what makes the workers this daemon's.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: midwatch
  namespace: midwatch
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: midwatch
  namespace: midwatch
spec:
  # A home has one daemon. Workers continue while it is replaced.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: midwatch
  template:
    metadata:
      labels:
        app: midwatch
    spec:
      serviceAccountName: midwatch
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: daemon
          image: registry.example/midwatch-worker:1
          args:
            - daemon
            - run
            - --listen=0.0.0.0:7410
            # The URL of your Ingress, which must provide TLS.
            - --public-url=https://midwatch.example
            - --behind-proxy
          env:
            - name: MIDWATCH_HOME
              value: /var/lib/midwatch
          envFrom:
            - secretRef:
                name: midwatch
          ports:
            - name: http
              containerPort: 7410
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: home
              mountPath: /var/lib/midwatch
            - name: config
              mountPath: /var/lib/midwatch/config.toml
              subPath: config.toml
      volumes:
        - name: home
          persistentVolumeClaim:
            claimName: midwatch
        - name: config
          configMap:
            name: midwatch
---
apiVersion: v1
kind: Service
metadata:
  name: midwatch
  namespace: midwatch
spec:
  selector:
    app: midwatch
  ports:
    - name: http
      port: 7410
      targetPort: http
