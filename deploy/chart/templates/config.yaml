apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
data:
  ckpttui.toml: |
    spill_directory = "/var/lib/ckpttui"

    [share]
    pod = {{ toJson .Values.pods }}
    idle = {{ quote .Values.idle }}
    turn = {{ quote .Values.turn }}
    notice = {{ .Values.notice }}
    annotations.max_priority = {{ int .Values.bounds.maxPriority }}
    annotations.min_idle = {{ quote .Values.bounds.minIdle }}
    annotations.max_idle = {{ quote .Values.bounds.maxIdle }}
    {{- nindent 4 .Values.extraConfig }}
