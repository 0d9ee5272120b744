# A StatefulSet, because each replica's erasure log must outlive it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: standoff
spec:
  serviceName: standoff
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: standoff }
  template:
    metadata:
      labels: { app: standoff }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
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
        - name: standoff
          image: standoff:cpu
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          env:
            - name: STANDOFF_API_KEY
              valueFrom: { secretKeyRef: { name: standoff, key: api-key } }
            - name: STANDOFF_DATABASE_URL
              valueFrom: { secretKeyRef: { name: standoff, key: database-url } }
            - { name: STANDOFF_ENCRYPTION_KEY, value: /secrets/encryption.key }
            - { name: STANDOFF_TLS_CERT, value: /tls/tls.crt }
            - { name: STANDOFF_TLS_KEY, value: /tls/tls.key }
            - { name: STANDOFF_METRICS_LISTEN, value: "0.0.0.0:9090" }
            # One process for each core requested. The default would count all of the node's cores.
            - { name: STANDOFF_WORKERS, value: "2" }
          startupProbe: { grpc: { port: 50052 }, periodSeconds: 5, failureThreshold: 120 }
          livenessProbe: { grpc: { port: 50052 }, timeoutSeconds: 5 }
          # Unlike liveness, this one fails while the database is away.
          readinessProbe:
            grpc: { port: 50052, service: standoff.v1.StandoffService }
            periodSeconds: 3
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/standoff }
            - { name: tmp, mountPath: /tmp }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - name: secrets
          secret:
            secretName: standoff
            items: [{ key: encryption.key, path: encryption.key }]
        - name: tls
          secret: { secretName: standoff-tls }
  volumeClaimTemplates:
    - metadata: { name: home }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 2Gi } }
