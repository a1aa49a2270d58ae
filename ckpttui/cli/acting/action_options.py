"""The options of the commands that change a process's state, and the request that they make."""

import os
from collections.abc import Callable
from typing import Any

import click

from ckpttui.cli import common, selecting
from ckpttui.model import Goal
from ckpttui.model.events import MAX_NOTE_LENGTH, Request
from ckpttui.settings.config import positive_seconds


def _note(value: str) -> str:
    if len(value) > MAX_NOTE_LENGTH:
        raise ValueError(f"a note has at most {MAX_NOTE_LENGTH} characters")
    return os.fsencode(value).decode(errors="replace")


_BY_NAME: dict[str, Callable[[Any], Any]] = {
    "selectors": lambda command: selecting.selector_options(selecting.yes_option(command)),
    "tree": click.option("--tree", is_flag=True, help="Include every CUDA descendant."),
    "guard": common.guard_option,
    "boost": common.boost_option,
    "keep": click.option(
        "--keep-image",
        is_flag=True,
        help="Keep the image's RAM after the thaw, so that the next freeze or park is faster.",
    ),
    "disk": click.option(
        "--disk",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        help="Put the image in a file there, also if the process is frozen already.",
    ),
    "trace": click.option(
        "--trace", is_flag=True, help="Show the service thread's messages, and count its ioctls."
    ),
    "timeout": click.option(
        "--timeout",
        "lock_timeout",
        metavar="TIME",
        callback=common.parsed_by(positive_seconds),
        help="How long a lock waits for GPU work, such as 10s (the default) or 500ms.",
    ),
    "wait": click.option("--wait", is_flag=True, help="Wait for room on the GPU."),
    "wait-timeout": click.option(
        "--wait-timeout",
        metavar="TIME",
        callback=common.parsed_by(positive_seconds),
        help="Wait, but give up after this long, such as 30m.",
    ),
    "wake": click.option("--wake", is_flag=True, help="Thaw them all as soon as one has work."),
    "park": click.option("--park", is_flag=True, help="Park instead of freezing: see `park`."),
    "copy": click.option(
        "--park", is_flag=True, help="Prepare for a park instead: copy its memory to the host now."
    ),
    "for": click.option(
        "--for",
        "thaw_after",
        metavar="TIME",
        callback=common.parsed_by(positive_seconds),
        help="Thaw after this long, such as 30m.",
    ),
    "cancel": click.option(
        "--cancel", is_flag=True, help="Cancel what is queued for them, from any terminal."
    ),
    "note": click.option(
        "--note", callback=common.parsed_by(_note), help="Why, for other operators to see."
    ),
    "map": click.option(
        "--device-map",
        metavar="OLD=NEW,...",
        multiple=True,
        callback=common.device_map_callback,
        help="Restore onto other GPUs, by index or UUID.",
    ),
    "force": click.option("--force", is_flag=True, help="Go ahead although a check finds a risk."),
    "dry": click.option("--dry-run", is_flag=True, help="Show the steps and checks only."),
    "json": common.json_option,
    "driver": common.driver_option,
}


def options(names: str) -> Callable[[Any], Any]:
    """A decorator. The help shows them in this order."""

    def add(function: Any) -> Any:
        for name in reversed(names.split()):
            function = _BY_NAME[name](function)
        return function

    return add


def request_from(given: common.Globals, goal: Goal, **chosen: Any) -> Request:
    """The config supplies what the options leave open."""
    config = given.config
    settings = {"guard": config.guard, "boost": config.boost, "lock_timeout": config.lock_timeout}
    chosen = settings | {name: value for name, value in chosen.items() if value is not None}
    if chosen.get("disk") and (chosen.get("park") or goal is Goal.PARK):
        raise click.UsageError("A park keeps its copy in host memory. Leave out --park or --disk")
    if "wait_timeout" in chosen:
        chosen["wait"] = True
    if chosen.get("keep_image"):
        chosen["boost"] = True
    if goal is not Goal.LOAD:
        chosen["spill"] = config.spill_directory
    return Request(goal, route=given.route, **chosen)
