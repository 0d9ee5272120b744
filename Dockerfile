# docker build --target cpu -t standoff:cpu .
# docker build --target cuda -t standoff:cuda .

# Debian's SQLite can lose a commit when two processes write: sqlite.org/wal.html#walresetbug.
# The builds numbered from 100 need only the C library.
FROM mambaorg/micromamba:2 AS sqlite
RUN micromamba create -y -p /tmp/sqlite -c conda-forge --no-deps "libsqlite=3.54.1=*_100"

FROM python:3.14-slim-trixie AS base
COPY --from=sqlite /tmp/sqlite/lib/libsqlite3.so.3.* /opt/sqlite/
RUN echo /opt/sqlite > /etc/ld.so.conf.d/00-sqlite.conf && ldconfig \
    && python -c "import sqlite3; assert sqlite3.sqlite_version_info >= (3, 51, 3)"
ENV PIP_NO_CACHE_DIR=1 \
    STANDOFF_DATA=/var/lib/standoff/data \
    STANDOFF_LISTEN=0.0.0.0:50051 \
    STANDOFF_HEALTH_LISTEN=0.0.0.0:50052
RUN useradd --uid 10001 --create-home --home-dir /var/lib/standoff standoff
COPY deploy/healthcheck.py /usr/local/bin/healthcheck.py
VOLUME /var/lib/standoff
EXPOSE 50051
HEALTHCHECK --interval=10s --start-period=120s CMD ["python", "/usr/local/bin/healthcheck.py"]
ENTRYPOINT ["standoff"]

# The CUDA libraries come as wheels, so the host supplies only the driver.
FROM base AS cuda
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN --mount=target=/source pip install --no-deps -r /source/deploy/requirements-gpu.txt /source
USER 10001
CMD ["serve", "--device", "cuda"]

FROM base AS cpu
RUN --mount=target=/source pip install --no-deps -r /source/deploy/requirements-cpu.txt /source
USER 10001
CMD ["serve", "--device", "cpu"]
