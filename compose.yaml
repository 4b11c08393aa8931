# MODEL=openai/gpt-oss-120b docker compose up --build vllm    (or sglang)
# docs/install.md explains the volumes and the health check.

name: dsv41-moe

x-server: &server
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }
  ipc: host
  restart: unless-stopped
  env_file:
    - { path: .env, required: false }
  # A name with no value is passed on from the shell.
  environment:
    TRITON_CACHE_DIR: /root/.cache/triton
    HF_TOKEN:
    DSV41_MOE:
    DSV41_MOE_STRICT:
    DSV41_MOE_PRECISION:
    DSV41_MOE_BACKEND:
    DSV41_MOE_SCRATCH_MB:
    DSV41_MOE_PIN:
    DSV41_MOE_GRAPH_BS:
    DSV41_MOE_LADDER:
    DSV41_MOE_PLAN_TABLE:
    DSV41_MOE_TUNE:

x-patience: &patience
  start_period: 1h # a first start downloads the model, and compiles
  timeout: 30s # SGLang waits 20 s for a token before it answers

services:
  vllm:
    <<: *server
    build: { context: ., target: vllm, args: [SOURCE_COMMIT] }
    command: ${MODEL:-openai/gpt-oss-120b} ${FLAGS:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["vllm-cache:/root/.cache", "models:/root/.cache/huggingface"]
    healthcheck:
      <<: *patience
      test: curl -fsS --noproxy 127.0.0.1 http://127.0.0.1:8000/health

  sglang:
    <<: *server
    profiles: [sglang] # so that `up` alone starts one engine
    build: { context: ., target: sglang, args: [SOURCE_COMMIT] }
    command: >-
      sglang serve --model-path ${MODEL:-openai/gpt-oss-120b}
      --host 0.0.0.0 --enable-metrics ${FLAGS:-}
    ports: ["127.0.0.1:30000:30000"]
    volumes: ["sglang-cache:/root/.cache", "models:/root/.cache/huggingface"]
    healthcheck:
      <<: *patience
      test: curl -fsS --noproxy 127.0.0.1 http://127.0.0.1:30000/health

volumes:
  vllm-cache:
  sglang-cache:
  models:
