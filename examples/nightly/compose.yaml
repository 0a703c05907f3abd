# vLLM and the nightly job on one GPU host. docs/guides/nightly.md has the commands.
name: ctxagent

x-shared: &shared
  image: ctxagent-train
  restart: unless-stopped
  init: true
  ipc: host
  network_mode: host
  volumes:
    - state:/state
    - ${REPO:?Set REPO to the absolute path of your checkout}:${REPO}:ro
    - /var/run/docker.sock:/var/run/docker.sock
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  vllm:
    <<: *shared
    build: {context: ../.., target: train}
    command: [serve, --port, "8000"]
    volumes: [state:/state]
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?Set VLLM_API_KEY to a long random key}
      CTXAGENT_SERVE_HOST: ${SERVE_HOST:-127.0.0.1}
      # With a card for each, drop this, and set serve.gpus and nightly.gpus.
      CTXAGENT_SERVE_GPU_SHARE: "0.33"
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m

  nightly:
    <<: *shared
    pull_policy: never
    depends_on:
      vllm: {condition: service_healthy}
    environment:
      REPO: ${REPO}
      AT: ${AT:-23:00}  # In UTC.
      CTXAGENT_NIGHTLY_WEBHOOK: ${CTXAGENT_NIGHTLY_WEBHOOK:-}
      OPENAI_API_KEY: ${VLLM_API_KEY}
    entrypoint: [bash, -c]
    command:
      - |
        while sleep $$(( ($$(date -d "$$AT" +%s) - $$(date +%s) + 86399) % 86400 + 1 )); do
          for try in 1 2 3; do
            ctxagent nightly --repo "$$REPO" --preset gpu --base-url http://127.0.0.1:8000/v1 && break
            sleep 600
          done
        done

volumes:
  state:
