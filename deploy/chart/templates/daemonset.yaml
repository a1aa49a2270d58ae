{{- define "ckpttui.container" -}}
image: {{ required "Build deploy/Dockerfile, and name the image with --set image=NAME:TAG" .Values.image | quote }}
env:
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
  - {name: CKPTTUI_SYSTEM_CONFIG, value: /etc/ckpttui/ckpttui.toml}
  - {name: TMPDIR, value: /run/ckpttui}
  - {name: XDG_STATE_HOME, value: /var/lib/ckpttui/state}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    # To read another user's process, to open its pipes, and to give it a file for its image.
    add: [SYS_PTRACE, DAC_OVERRIDE, CHOWN]
volumeMounts:
  - {name: config, mountPath: /etc/ckpttui, readOnly: true}
  - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
  - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
  - {name: ledger, mountPath: /run/lock}
  - {name: disk, mountPath: /var/lib/ckpttui}
  - {name: temporary, mountPath: /run/ckpttui}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ckpttui}
  # The new pod starts first. That is how the old one tells an update from a removal.
  updateStrategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ckpttui}
      annotations:
        kubectl.kubernetes.io/default-container: sharer
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.metrics.port }}
        # So a changed config is rolled out, and a bad one stops the rollout.
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A freeze or a thaw must never be killed half-way.
      terminationGracePeriodSeconds: 600
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # The runtime's own profile would hide every process that runs under another.
        appArmorProfile: {type: Unconfined}
      containers:
        - name: sharer
          command: [python, -m, ckpttui.deploy.node, /run/ckpttui/ready]
          startupProbe:
            exec: {command: [test, -e, /run/ckpttui/ready]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 300
          resources: {{ toJson .Values.resources }}
          {{- include "ckpttui.container" . | nindent 10 }}
        - name: metrics
          command: [ckpttui, metrics, --address, 0.0.0.0, --port, {{ quote .Values.metrics.port }}]
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          {{- include "ckpttui.container" . | nindent 10 }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pod-names, hostPath: {path: /var/log/pods, type: Directory}}
        - {name: ledger, hostPath: {path: /run/lock, type: DirectoryOrCreate}}
        - {name: disk, hostPath: {path: {{ quote .Values.hostDirectory }}, type: DirectoryOrCreate}}
        - {name: temporary, emptyDir: {}}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ckpttui}
  podMetricsEndpoints:
    - port: metrics
      # The dashboard and the alerts know a node by this label, which must outlast the pod.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
