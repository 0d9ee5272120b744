"""The image's health check: exits with 0 if the server in this container is serving."""

import os

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

port = os.environ["STANDOFF_HEALTH_LISTEN"].rpartition(":")[2]
with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
    request = health_pb2.HealthCheckRequest(service="standoff.v1.StandoffService")
    answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=3)
raise SystemExit(answer.status != answer.SERVING)
