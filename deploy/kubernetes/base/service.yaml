# Headless: the name resolves to every ready pod, and the SDK takes turns among them.
apiVersion: v1
kind: Service
metadata:
  name: standoff
spec:
  clusterIP: None
  selector: { app: standoff }
  ports: [{ name: grpc, port: 50051, appProtocol: grpc }]
