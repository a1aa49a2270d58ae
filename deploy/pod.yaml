# A server that shares its GPU. Only the annotations are ckpttui's. See docs/kubernetes.md.
apiVersion: v1
kind: Pod
metadata:
  name: chat
  annotations:
    ckpttui.io/share: "true"
    ckpttui.io/idle: 5m
spec:
  runtimeClassName: nvidia
  containers:
    - name: server
      image: vllm/vllm-openai
      args: [--model, Qwen/Qwen3-8B]
      resources:
        limits: {nvidia.com/gpu: 1, memory: 32Gi}
      startupProbe:
        httpGet: {path: /health, port: 8000}
        failureThreshold: 120
      livenessProbe:
        httpGet: {path: /health, port: 8000}
