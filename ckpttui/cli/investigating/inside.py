"""Prints what boost saw of a step from inside the process."""

from ckpttui.cli import common
from ckpttui.measure.ioctls import describe
from ckpttui.measure.timeline import Timeline


def print_inside(timeline: Timeline) -> None:
    for step_record in timeline.step_records:
        if step_record.finished and step_record.finished.inside:
            common.print_out()
            common.print_out(f"{step_record.started.pid} {step_record}")
            rows = [row.cells for row in describe(step_record.finished.inside)]
            common.print_table([["CALL", "COUNT", "TIME"], *rows], right=(1, 2))
