apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: standoff
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: standoff }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: standoff
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: standoff }
