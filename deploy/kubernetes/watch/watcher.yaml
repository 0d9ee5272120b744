# Needs the secret standoff-watch: see docs/cameras.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: standoff-watch-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: standoff-watch
spec:
  # Two pods on one camera would report everyone twice. Add cameras in site.toml.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: standoff-watch }
  template:
    metadata:
      labels: { app: standoff-watch }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: watch
          image: standoff:cpu
          # The name resolves to every ready replica. The certificate must be valid for it.
          args: [
            watch, --config, /etc/standoff/site.toml, --state-directory, /var/lib/standoff/watch,
            --json, --server, "standoff:50051", --ca, /tls/tls.crt,
          ]
          env:
            - name: GATE_CAMERA
              valueFrom: { secretKeyRef: { name: standoff-watch, key: gate-camera } }
            - name: STANDOFF_API_KEY
              valueFrom: { secretKeyRef: { name: standoff-watch, key: api-key } }
            - name: WEBHOOK_URL
              valueFrom: { secretKeyRef: { name: standoff-watch, key: webhook-url } }
            - name: STANDOFF_WEBHOOK_SECRET
              valueFrom: { secretKeyRef: { name: standoff-watch, key: webhook-secret } }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: site, mountPath: /etc/standoff, readOnly: true }
            - { name: state, mountPath: /var/lib/standoff }
      volumes:
        - name: site
          configMap: { name: standoff-site }
        - name: state
          persistentVolumeClaim: { claimName: standoff-watch-state }
        - name: tls
          secret:
            secretName: standoff-tls
            items: [{ key: tls.crt, path: tls.crt }]
