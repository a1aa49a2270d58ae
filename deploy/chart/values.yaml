# The image that you built from deploy/Dockerfile. Shared pods copy the helper out of it.
image: ""
imagePullSecrets: []

# The sharer needs NVML, which this runtime gives it without using one of the node's GPU slices.
# Leave it empty if NVIDIA's runtime is the node's default.
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
priorityClassName: system-node-critical

# The pods that may opt in, as NAMESPACE/NAME. For example: ["ml/*", "research/*"]
pods: ["*"]

# For a pod with no annotation of its own.
idle: 10m
turn: 30s

# Whether a pod that waits is told why, in its log. That names the commands of other pods with its uid.
notice: false

# A pod's annotations are held within these.
bounds:
  maxPriority: 10
  minIdle: 10s
  maxIdle: 24h

# More of the config, after the keys of [share] above: its other keys, and then [[share.rules]].
extraConfig: ""

# On a local disk of each node: what does not fit in a pod's memory limit, and the sharer's records.
hostDirectory: /var/lib/ckpttui

# The sharer has no memory limit, since its end would keep the sleepers waiting.
resources:
  requests: {cpu: 50m, memory: 256Mi}

metrics:
  port: 9842
  # For the Prometheus Operator.
  podMonitor: false
