"""`ckpttui bench`."""

import dataclasses
from pathlib import Path

import click
import msgspec

from ckpttui import schema
from ckpttui.bench.cycles import GUARD, STOCK, SWITCH, VARIANTS, Bench, Cycle, Report, room_for
from ckpttui.bench.switches import Switches
from ckpttui.cli import common
from ckpttui.errors import CkpttuiError, Refused
from ckpttui.support import text
from ckpttui.support.text import GIB, MIB

_DEFAULT_SIZES = (GIB, 8 * GIB, 32 * GIB)
_CHOICES = (*VARIANTS, GUARD, SWITCH)
_PLOT_WIDTH = 50
_PARTS = {"p": "prepare", "s": "checkpoint.stage", ">": "checkpoint.copy", "<": "restore.copy"}


def _sizes(value: str) -> list[int]:
    sizes = [text.parse_size(each) // MIB * MIB for each in value.split(",")]
    if not all(sizes):
        raise ValueError("each size must be at least 1 MiB")
    return sizes


def _variants(value: str) -> list[str]:
    names = [each.strip().lower() for each in value.split(",")]
    for name in (name for name in names if name not in _CHOICES):
        raise ValueError(f"there is no variant {name!r}. Choose from: {', '.join(_CHOICES)}")
    return list(dict.fromkeys(names))


@click.command()
@click.option(
    "--sizes",
    callback=common.parsed_by(_sizes),
    help="Such as 512MiB,8,64; a bare number is GiB. Default: 1,8,32, as far as they fit.",
)
@click.option(
    "--variants",
    default=",".join(_CHOICES[:-1]),
    callback=common.parsed_by(_variants),
    help=f"Any of {', '.join(_CHOICES)}. Default: all but {SWITCH}, which fills the card.",
)
@click.option("--repeat", default=1, type=click.IntRange(1), help="Cycles each; shows the median.")
@click.option("--zeros", default=0, type=click.IntRange(0, 99), help="Percent of the memory.")
@click.option(
    "--disk",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Where the disk variant puts its image.",
)
@click.option("--gpu", "gpu_index", default=0, help="The GPU's index.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write JSON.")
@common.json_option
@common.pass_globals
def bench(
    options: common.Globals,
    sizes: list[int] | None,
    variants: list[str],
    repeat: int,
    zeros: int,
    disk: str | None,
    gpu_index: int,
    output: Path | None,
    as_json: bool,
) -> None:
    """Measure stock and boosted transfers on this GPU.

    Starts a CUDA process of its own, and verifies its every byte after every cycle.

    \b
    Example:
      ckpttui bench --sizes 8,64 --variants pipes,boost,prepared -o bench.json
    """
    options.require_writable()
    snapshot = options.monitor().snapshot()
    gpu = next((gpu for gpu in snapshot.gpus if gpu.index == gpu_index), None)
    if gpu is None:
        missing = f"There is no GPU {gpu_index}. See `ckpttui list`"
        raise CkpttuiError(missing if snapshot.gpus else " ".join(snapshot.warnings))
    if output and not output.parent.is_dir():
        raise click.BadParameter(f"there is no directory {output.parent}", param_hint="--output")
    room = room_for(gpu, snapshot)
    sizes = sizes or [each for each in _DEFAULT_SIZES if each <= room] or [64 * MIB]
    if max(sizes) > room:
        fits = text.size(max(0, room))
        raise Refused(
            f"{text.size(max(sizes))} does not fit: there is room for {fits}. Lower --sizes"
        )

    running = Bench(
        options.host, gpu, snapshot, lambda now: common.print_err(f"{now} ..."), zeros / 100, disk
    )
    cycles = [variant for variant in variants if variant in VARIANTS]
    for size in sizes if cycles else ():
        running.measure(size, cycles, repeat)
    if GUARD in variants:
        running.measure_guard()
    if SWITCH in variants:
        running.measure_switches(snapshot)
    document = {"schema": schema.SCHEMA, **dataclasses.asdict(running.report)}
    if as_json:
        common.print_json(document)
    else:
        _print_report(running.report)
    if output:
        output.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _print_report(report: Report) -> None:
    if report.simulated:
        common.print_out(common.SIMULATED)
    common.print_out(f"{report.gpu}, driver {report.driver}, {report.cpus} CPUs, THP {report.thp}")
    if report.link:
        rates = (
            f"{name.replace('_', ' ')} {text.rate(rate)}" for name, rate in report.link.items()
        )
        common.print_out(f"link: {', '.join(rates)}")
    cycles = list(report.medians())
    for size in dict.fromkeys(cycle.size for cycle in cycles):
        group = [cycle for cycle in cycles if cycle.size == size]
        common.print_out()
        titles = "commands,gain,paused,gain,prepare,checkpoint,stage,copy,link,restore,copy,link"
        rows = [
            [text.size(size), *titles.split(",")],
            *(_row(each, group, report) for each in group),
        ]
        common.print_table(rows, right=range(1, len(rows[0])))
        common.print_out()
        longest = max(cycle.commands for cycle in group)
        common.print_table([[each.variant, _bar(each, longest)] for each in group])
        for each in group:
            _print_holdings(each, report)
    if cycles:
        common.print_out()
        common.print_out("Seconds. paused: lock to unlock. link: the copy against the pinned link.")
        common.print_out(
            "p prepare, s stage, > copy out, < copy in, . the rest. Every byte was verified."
        )
    if cost := report.guard:
        line = f"The guard adds {cost.added_per_call:.0f} ns to a call"
        if cost.pytorch_launch and cost.added_per_pytorch_launch is not None:
            share = cost.added_per_pytorch_launch / cost.pytorch_launch
            line += f", and {share:.1%} to a PyTorch launch of {cost.pytorch_launch:.0f} ns"
        common.print_out(f"{line}.")
    for switch in report.switches:
        common.print_out(_describe_switch(switch))
    for line in report.skipped:
        common.print_out(f"Skipped {line}")


def _describe_switch(switch: Switches) -> str:
    share = switch.copy_in_share_of_link
    own = [text.duration(x) for x in (switch.own_seconds, switch.back_to_back_own_seconds) if x]
    return (
        f"A switch between {switch.case}, {text.size(switch.size)} each, takes "
        f"{text.duration(switch.seconds)}. That is "
        f"{switch.seconds / switch.shortfall_link_seconds:.2f} times the link's time for the "
        f"{text.size(switch.shortfall_bytes)} that the card lacks. "
        f"Back to back it takes {text.duration(switch.back_to_back_seconds)}. "
        + (f"Of those, ckpttui's own share is {' and '.join(own)}. " if len(own) == 2 else "")
        + f"Each takes up to {text.size(switch.host_copy_bytes)} of host memory. "
        f"{text.size(switch.copied_in_bytes)} came in"
        + (f", at {share:.0%} of the link's rate." if share else ".")
    )


def _print_holdings(cycle: Cycle, report: Report) -> None:
    if cycle.image_disk_bytes and report.disk:
        for step, way in (("checkpoint", "write"), ("restore", "read")):
            speed, own = cycle.image_disk_bytes / cycle.steps[step], report.disk[way]
            share = f"{speed / own:.0%} of the disk's own {text.rate(own)}"
            common.print_out(f"{cycle.variant}: the whole {step} at {text.rate(speed)}, {share}")
    elif report.zeros and cycle.image_ram_bytes:
        held = text.size(cycle.image_ram_bytes)
        common.print_out(f"{cycle.variant}: with {report.zeros:.0%} zeros, the image takes {held}")


def _row(cycle: Cycle, group: list[Cycle], report: Report) -> list[str]:
    stock = next((each for each in group if each.variant in STOCK), None)
    times = cycle.steps | cycle.phases

    def seconds(name: str) -> str:
        return f"{times[name]:.2f}" if name in times else "-"

    def of_link(name: str, link: str) -> str:
        if not (times.get(name) and cycle.image_bytes and link in report.link):
            return "-"
        return f"{cycle.image_bytes / times[name] / report.link[link]:.0%}"

    return [
        cycle.variant,
        f"{cycle.commands:.2f}",
        f"{stock.commands / cycle.commands:.1f}x" if stock else "-",
        f"{cycle.paused:.2f}",
        f"{stock.paused / cycle.paused:.1f}x" if stock else "-",
        *map(seconds, ("prepare", "checkpoint", "checkpoint.stage", "checkpoint.copy")),
        of_link("checkpoint.copy", "pinned_out"),
        *map(seconds, ("restore", "restore.copy")),
        of_link("restore.copy", "pinned_in"),
    ]


def _bar(cycle: Cycle, longest: float) -> str:
    times, scale = cycle.steps | cycle.phases, _PLOT_WIDTH / longest
    bar = "".join(mark * round(times.get(name, 0) * scale) for mark, name in _PARTS.items())
    return bar.ljust(round(cycle.commands * scale), ".")
