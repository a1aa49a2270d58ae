# Three servers on one card. Each may take nearly all of it, and the idle ones make way.
# First run `sudo ckpttui service --install`. See docs/containers.md.
x-shared: &shared
  restart: unless-stopped
  devices:
    - nvidia.com/gpu=all
    - ckpttui.io/helper=on

services:
  chat:
    <<: *shared
    image: vllm/vllm-openai
    command: [--model, Qwen/Qwen3-8B]
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 2gb

  code:
    <<: *shared
    image: vllm/vllm-openai
    command: [--model, Qwen/Qwen2.5-Coder-7B-Instruct]
    ports: ["127.0.0.1:8002:8000"]
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 2gb

  ollama:
    <<: *shared
    image: ollama/ollama
    ports: ["127.0.0.1:11434:11434"]
    volumes: ["ollama:/root/.ollama"]

volumes:
  models:
  ollama:
