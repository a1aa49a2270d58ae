"""What scripts and programs can depend on, as a set of lines. Runs on any version of ckpttui."""

import inspect
import json
import re
import subprocess
import sys

import click

import ckpttui
from ckpttui.cli.root import root

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def run(*arguments, code=0):
    command = [sys.executable, "-m", "ckpttui", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == code, f"{arguments}: exit {done.returncode}\n{done.stderr}"
    return done.stdout


def flags(command=root, path="ckpttui"):
    context, lines = click.Context(command), {path}
    for option in (each for each in command.params if isinstance(each, click.Option)):
        for name in (*option.opts, *option.secondary_opts):
            lines.add(f"{path} {name}" + " VALUE" * (not option.is_flag))
            lines |= {f"{path} {name} {each}" for each in getattr(option.type, "choices", ())}
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            lines |= flags(command.get_command(context, name), f"{path} {name}")
    return lines


def api():
    lines = set()
    for name in ckpttui.__all__:
        public = getattr(ckpttui, name)
        if not isinstance(public, type):
            lines.add(f"{name}()")
            for each in inspect.signature(public).parameters.values():
                default = "" if each.default is each.empty else f"={each.default!r}"
                lines.add(f"{name}({each.name}{default}) {each.kind.description}")
        elif issubclass(public, Exception):
            lines |= {f"{name} is a {base.__name__}" for base in public.__mro__[1:-2]}
        else:
            lines |= {f"{name}.{field}" for field in public.__annotations__}
    return lines


def json_keys(value, path):
    """A line for each key, and one more with its type unless it is null."""
    if isinstance(value, dict):
        # Which phases a step shows depends on when the samples fell.
        keys = () if path.endswith(".phases") else value
        return {path}.union(*(json_keys(value[key], f"{path}.{key}") for key in keys))
    if isinstance(value, list):
        return {path}.union(*(json_keys(each, f"{path}[]") for each in value))
    return {path} if value is None else {path, f"{path} {_JSON_TYPES[type(value)]}"}


def metrics(exposition):
    lines = set(re.findall(r"(?m)^# TYPE (.*)", exposition))
    for name, labels in re.findall(r"(?m)^(\w+)(\{.*\})? ", exposition):
        lines.add(" ".join([name, *re.findall(r'(\w+)="', labels)]))
    return lines


def outputs(pid):
    """Takes a running stand-in through a cycle. Returns the JSON's lines and the metrics'."""
    keys = set()

    def ask(name, *arguments, code=0):
        answer = json.loads(run(*name.split(), *arguments, "--json", code=code))
        keys.update(json_keys(answer, f"{name}: "))

    ask("list")
    ask("freeze", pid, "--note", "lent to the eval")
    ask("list")
    exposition = run("metrics", "--once")
    ask("image map", pid)
    ask("image read", pid, 0, 4)
    ask("image find", pid, "--u32", 101)
    ask("lock", pid, code=3)
    ask("thaw", pid)
    ask("history")
    ask("doctor")
    ask("bench", "--sizes", "8MiB", "--variants", "pipes")
    return keys, metrics(exposition)
