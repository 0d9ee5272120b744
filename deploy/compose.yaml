# Needs STANDOFF_API_KEY, POSTGRES_PASSWORD and the files in secrets/: see docs/deployment.md.
name: standoff

services:
  standoff:
    build: { context: .., target: cpu }
    image: standoff:cpu
    restart: unless-stopped
    stop_grace_period: 45s
    ports: ["127.0.0.1:50051:50051"]
    environment:
      STANDOFF_API_KEY: ${STANDOFF_API_KEY:?set the admin key}
      STANDOFF_DATABASE_URL: postgresql://standoff@postgres/standoff
      PGPASSWORD: ${POSTGRES_PASSWORD:?set a database password}
      STANDOFF_TLS_CERT: /run/secrets/tls.crt
      STANDOFF_TLS_KEY: /run/secrets/tls.key
      STANDOFF_ENCRYPTION_KEY: /run/secrets/encryption.key
    secrets: [tls.crt, tls.key, encryption.key]
    volumes: ["standoff:/var/lib/standoff"]
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: standoff
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a database password}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, standoff]
      interval: 5s

secrets:
  tls.crt: { file: secrets/tls.crt }
  tls.key: { file: secrets/tls.key }
  encryption.key: { file: secrets/encryption.key }

volumes:
  standoff:
  postgres:
