# A watcher beside compose.yaml: docker compose -f compose.yaml -f compose.watch.yaml up -d
# Needs GATE_CAMERA, WATCH_API_KEY, WEBHOOK_URL and WEBHOOK_SECRET: see docs/cameras.md.
services:
  watch:
    image: standoff:cpu
    restart: unless-stopped
    stop_grace_period: 45s
    # The name resolves to every replica. The certificate must be valid for it.
    command: [
      watch, --config, /etc/standoff/site.toml, --state-directory, /var/lib/standoff/watch, --json,
      --server, "standoff:50051", --ca, /run/secrets/tls.crt,
    ]
    environment:
      GATE_CAMERA: ${GATE_CAMERA:?set the camera's address}
      STANDOFF_API_KEY: ${WATCH_API_KEY:?set a key with the match role}
      WEBHOOK_URL: ${WEBHOOK_URL:?set where sightings go}
      STANDOFF_WEBHOOK_SECRET: ${WEBHOOK_SECRET:?set the secret that signs them}
    volumes:
      # The directory, because an editor replaces the file, which a mount of the file would miss.
      - ${SITE_DIRECTORY:-./kubernetes/watch}:/etc/standoff:ro
      - watch-state:/var/lib/standoff
    secrets: [tls.crt]
    healthcheck: { disable: true } # The image's check is for a server.
    logging: { driver: local } # It rotates, and the log holds names.
    depends_on:
      standoff: { condition: service_healthy }
volumes:
  watch-state:
