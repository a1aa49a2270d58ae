"""Prints what boost saw of a step from inside the process."""

from ckpttui.cli import common
from ckpttui.measure.ioctls import describe
from ckpttui.measure.timeline import Timeline


def say_inside(timeline: Timeline) -> None:
    for leg in timeline.legs:
        if leg.finished and leg.finished.inside:
            common.say()
            common.say(f"{leg.started.pid} {leg}")
            rows = [row.cells for row in describe(leg.finished.inside)]
            common.say_table([["CALL", "COUNT", "TIME"], *rows], right=(1, 2))
