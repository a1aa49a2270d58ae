groups:
  - name: ckpttui
    rules:
      - alert: CudaProcessLeftLocked
        expr: ckpttui_process_alarm{alarm="left locked"}
        for: 2m
        annotations:
          summary: "Its CUDA calls hang. On {{ $labels.instance }}: ckpttui thaw {{ $labels.pid }}"
      - alert: CudaProcessFrozenTooLong
        # By state rather than by age, which is unknown after another tool's freeze.
        expr: >-
          ckpttui_process_state{state="checkpointed"}
          unless ignoring (state, status) ckpttui_share_status{status="asleep"}
        for: 6h
        annotations:
          summary: "{{ $labels.pid }} on {{ $labels.instance }} has been frozen for six hours"
      - alert: CudaProcessStranded
        expr: ckpttui_process_alarm{alarm="stranded"}
        annotations:
          summary: "A restore of {{ $labels.pid }} on {{ $labels.instance }} failed half-way"
      - alert: CudaProcessWaitingTooLong
        # By the flag rather than by its seconds, which an unguarded process does not keep.
        expr: ckpttui_process_waiting == 1
        for: 10m
        annotations:
          summary: "It has had work held for ten minutes. On {{ $labels.instance }}: ckpttui thaw {{ $labels.pid }}"
      - alert: CudaThawQueuedTooLong
        expr: ckpttui_process_queued_seconds
        for: 1h
        annotations:
          summary: "A thaw of {{ $labels.pid }} on {{ $labels.instance }} has been queued for an hour"
      - alert: CudaSleepersWithoutSharer
        expr: ckpttui_sleepers_without_sharer > 0
        for: 2m
        annotations:
          summary: "Nobody will wake {{ $value }} on {{ $labels.instance }}. See: ckpttui status"
      - alert: CudaSleepersOutOfSight
        # On Kubernetes the exporter goes down with the sharer's pod, so the alert above cannot fire.
        expr: >-
          max by (instance) (
            (last_over_time(ckpttui_sleepers[1h]) > 0)
            or (last_over_time(ckpttui_sleepers_without_sharer[1h]) > 0)
          ) unless on (instance) ckpttui_sleepers
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} had sleepers, and has stopped reporting. Check its sharer"
