# A Ray head, two worker nodes and PostgreSQL on one machine, without GPUs: see docs/deployment.md.
name: stateward

x-node: &node
  build:
    context: ../../..
    dockerfile: stateward/cluster/deploy/Dockerfile
  restart: unless-stopped
  init: true
  shm_size: 1gb
  stop_grace_period: 3m  # more than the image lets Ray take to hand conversations over
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
    STATEWARD_API_KEY: ${STATEWARD_API_KEY:?set it to a long random string}
    STATEWARD_LEDGER: postgresql://stateward:${POSTGRES_PASSWORD:?}@postgres/stateward
    STATEWARD_INSECURE_NODES: "true"  # this network never leaves the machine
    STATEWARD_MODEL:

x-worker: &worker
  <<: *node
  command: ray start --block --address=head:6379 --object-store-memory=200000000
  healthcheck:
    test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:52365/api/healthz')"
    start_period: 2m

services:
  head:
    <<: *node
    # Ray keeps the Serve config in memory, so every start of the head deploys it again.
    command:
      - bash
      - -c
      - |
        until serve deploy /etc/stateward/serve.yaml; do sleep 2; done &
        exec ray start --block --head --num-cpus=0 --object-store-memory=200000000
    pre_stop:
      - command: serve shutdown --yes
    configs:
      - source: serve
        target: /etc/stateward/serve.yaml
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - head:/var/lib/stateward
    healthcheck:
      test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"
      start_period: 15m
    depends_on:  # so it stops first, while the workers can still write their states
      postgres:
        condition: service_healthy
      worker-1:
        condition: service_started
      worker-2:
        condition: service_started

  worker-1:
    <<: *worker
    volumes:
      - worker-1:/var/lib/stateward

  worker-2:
    <<: *worker
    volumes:
      - worker-2:/var/lib/stateward

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: stateward
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long string of letters and digits}
    volumes:
      - ledger:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready --host=127.0.0.1 --username=stateward
      interval: 5s
      start_period: 1m

configs:
  serve:
    file: serve.yaml

volumes:
  head:
  worker-1:
  worker-2:
  ledger:
