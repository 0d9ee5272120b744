apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images: [{ name: standoff, newTag: cuda }]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: standoff
      spec:
        template:
          spec:
            tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
            containers:
              - name: standoff
                # Each worker holds the models on the GPU, and a connection to PostgreSQL.
                env: [{ name: STANDOFF_WORKERS, value: "5" }]
                resources:
                  requests: { cpu: "6", memory: 8Gi }
                  limits: { memory: 16Gi, nvidia.com/gpu: 1 }
