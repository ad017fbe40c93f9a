# Prefect on PostgreSQL, an S3 store and two workers, on one machine. docs/how-to/run-in-containers.md shows
# its use. It needs POSTGRES_PASSWORD, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, in the environment or in
# deployments/.env. The workers also get all else in that file, such as HF_TOKEN.
name: headrace

x-image: &image
  image: headrace:cpu
  build: {context: .., dockerfile: deployments/Dockerfile, target: cpu}

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}

x-client-environment: &client-environment
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_UI_URL: http://127.0.0.1:4200 # for the links in notifications

x-worker: &worker
  image: headrace:cpu
  pull_policy: never # the service `prefect` builds it
  restart: unless-stopped
  init: true
  shm_size: 8gb
  env_file: [{path: .env, required: false}]
  environment: *client-environment
  depends_on:
    prefect: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment: {POSTGRES_USER: prefect, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}"}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      start_period: 2m

  prefect:
    <<: *image
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect@postgres/prefect
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    ports: ["127.0.0.1:4200:4200"] # Prefect has no login by default
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 10s
      start_period: 5m

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 2m

  bucket:
    image: headrace:cpu
    pull_policy: never
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('headrace', exist_ok=True)"]
    environment: *client-environment
    depends_on:
      s3: {condition: service_healthy}

  cpu-worker:
    <<: *worker
    command: [prefect, worker, start, --pool, cpu, --type, process]

  # compose.cuda.yaml gives it the GPUs.
  gpu-worker:
    <<: *worker
    command: [prefect, worker, start, --pool, gpu, --type, process]

volumes:
  postgres:
  s3:
