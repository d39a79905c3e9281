# A nightly job with its servers and workers, on one machine. docs/guides/compose.md lists the settings, which go in .env.
name: halograph

x-environment: &environment
  DO_NOT_TRACK: "true"
  MLFLOW_DISABLE_TELEMETRY: "true"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  # Docker may give every container the site's proxy, which cannot reach these.
  NO_PROXY: &direct 127.0.0.1,localhost,prefect,mlflow,${NO_PROXY:-}
  no_proxy: *direct

x-health: &health
  interval: 15s
  timeout: 15s
  retries: 3
  start_period: 180s

x-halograph: &halograph
  build: .
  init: true
  restart: unless-stopped
  environment: *environment

# The driver and every worker see the workspace and the job's folder at the same paths.
x-job-volumes: &job-volumes
  - workspace:/workspace
  - ${JOB_FOLDER:-./job}:/job

x-worker: &worker
  <<: *halograph
  volumes: *job-volumes
  shm_size: 1gb
  depends_on:
    scheduler: {condition: service_healthy}
  healthcheck:
    <<: *health
    interval: 60s
    test:
      - CMD
      - python
      - -c
      - |
        import distributed, socket
        with distributed.Client("tcp://scheduler:8786", timeout=5) as client:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        assert any(worker["name"].startswith(socket.gethostname()) for worker in workers)

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: halograph
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      # Over TCP, on which the server does not listen until the databases are made.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=halograph, --dbname=mlflow]

  prefect:
    <<: *halograph
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      <<: *environment
      PGPASSWORD: *password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://halograph@postgres:5432/prefect
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/halograph/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/ready')"]

  mlflow:
    <<: *halograph
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --backend-store-uri=postgresql+psycopg2://halograph@postgres:5432/mlflow
      - --artifacts-destination=/artifacts
      - --allowed-hosts=mlflow:5000,127.0.0.1:*,localhost:*
      - --uvicorn-opts=--lifespan off # it only looks after MLflow's assistant and job runner
    environment:
      <<: *environment
      PGPASSWORD: *password
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes:
      - artifacts:/artifacts
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"]

  # Not published: whoever reaches a Dask scheduler can run code on its workers.
  scheduler:
    <<: *halograph
    command: [dask, scheduler, --host=0.0.0.0, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8787/health')"]

  cpu-worker:
    <<: *worker
    command: [halograph, worker, "tcp://scheduler:8786", --device=cpu, "--threads=${CPU_THREADS:-2}"]
    deploy:
      replicas: ${CPU_WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [halograph, worker, "tcp://scheduler:8786", --device=all] # NCCL uses NVLink only within a container
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  schedule:
    <<: *halograph
    command:
      - halograph
      - schedule
      - /job/${JOB_FILE:-job.yaml}
      - --cron=${CRON:-0 2 * * *}
      - --timezone=${TIMEZONE:-UTC}
      - --scheduler=tcp://scheduler:8786
      - --workspace=/workspace
    environment:
      <<: *environment
      PREFECT_API_URL: http://prefect:4200/api
      MLFLOW_TRACKING_URI: http://mlflow:5000
      HALOGRAPH_MLFLOW_UI: http://127.0.0.1:5000
      PREFECT_RUNNER_SERVER_ENABLE: "true"
      PREFECT_RUNNER_SERVER_HOST: 127.0.0.1
      PREFECT_RUNNER_SERVER_PORT: "8080"
    volumes: *job-volumes
    stop_grace_period: 45s # time to cancel a run in good order
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}
      scheduler: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/health')"]

configs:
  # One database each, as both keep their schema's version in a table of the same name.
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

volumes:
  artifacts:
  postgres:
  workspace:
