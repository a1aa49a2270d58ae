"""Where a process's GPU state is, at rest and in the middle of a step. Pure."""

from typing import NamedTuple

from ckpttui.measure.timeline import StepRecord
from ckpttui.model import Process, State, Step, total_bytes
from ckpttui.model.events import Task

_STEPS_THAT_MOVE = (Step.PARK, Step.UNPARK, Step.RESTORE)


class Places(NamedTuple):
    """Bytes, which add up to its footprint. A host copy of what is on the GPU does not count."""

    gpu: int
    ram: int
    disk: int
    zeros: int  # they have left the GPU, and take no room anywhere


def places_of(process: Process, step: StepRecord | None = None) -> Places | None:
    """`step` is its latest, if its transition is still under way. `None` if that is unknown.

    The driver holds all of the GPU memory until a checkpoint's end, and takes it all at a
    restore's start. In those steps a byte therefore counts as moved once it has been copied.
    """
    image, parked = process.image, process.bytes_in_host_copy
    most_in_ram = image.ram_bytes
    if step and step.step in (Task.CHECKPOINT, Task.RESTORE) and (size := step.size_bytes):
        is_done = step.finished and not step.finished.error
        copied = size if is_done else min(size, int(step.copied_bytes))
        away = copied if step.step is Task.CHECKPOINT else size - copied
        on_gpu = size - max(away, min(size, parked))
        if step.step is Task.CHECKPOINT and most_in_ram == 0:
            # The helper counts the image's memory only at the step's end. Until then it shows as
            # growth, or is in RssAnon already if the image was prepared.
            most_in_ram = max(step.staged_bytes, process.usage.rss_anon_bytes or 0)
    elif process.step in _STEPS_THAT_MOVE and (size := total_bytes(image.footprint)):
        # The helper counts what is parked only at a step's end, and NVML follows it meanwhile.
        on_gpu = min(size, process.gpu_bytes or 0)
        parked = parked if process.step is Step.RESTORE else size - on_gpu
    elif process.state is State.CHECKPOINTED and process.image_bytes is not None:
        size, on_gpu = process.image_bytes, 0
    elif process.gpu_bytes:
        size, on_gpu = process.gpu_bytes + parked, process.gpu_bytes
    else:
        return None
    away = size - on_gpu
    in_image = max(0, away - parked)
    disk = min(parked, process.host_copy_disk_bytes) + min(in_image, image.disk_bytes or 0)
    # Without the helper, an image takes all of its size.
    image_ram = in_image if most_in_ram is None else min(in_image, most_in_ram)
    disk = min(away, disk)
    ram = min(away - disk, min(parked, process.host_copy_bytes) + image_ram)
    return Places(on_gpu, ram, disk, away - ram - disk) if size else None
