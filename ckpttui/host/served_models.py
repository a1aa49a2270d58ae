"""Reads from an inference server's command line which model it serves. Pure."""

import re

_PYTHON = r"\S*python[0-9.]*(?: -[uBOsEIP]+)*"
# It is anchored, since a shell's command line may hold those of several servers.
_SERVER = re.compile(
    rf"(?:(?:{_PYTHON} )?(?:\S*/)?(?:vllm|sglang) serve"
    rf"|{_PYTHON} -m (?:vllm\.entrypoints\.cli\.main serve|vllm\.entrypoints\.[\w.]*api_server"
    r"|sglang\.launch_server))(?P<arguments> .*)"
)
_IN_HUGGING_FACE_CACHE = re.compile(r"--([^/]+?)/snapshots/[0-9a-f]+$")


def served_model(command: str) -> str | None:
    """Such as "Qwen3-8B:8001". The port, if one is given, tells two servers of one model apart."""
    if not (server := _SERVER.match(command)):
        return None
    arguments = server["arguments"]
    first = re.match(r" +([^-\s]\S*)", arguments)
    model = _option(arguments, "model(?:[-_]path)?") or (first and first[1])
    if not (model := model or _option(arguments, "served[-_]model[-_]name")):
        return None
    path = model.rstrip("/")
    cached = _IN_HUGGING_FACE_CACHE.search(path)
    name = (cached[1].rpartition("--")[2] if cached else path.rpartition("/")[2]) or model
    port = _option(arguments, "port")
    return f"{name}:{port}" if port else name


def _option(arguments: str, name: str) -> str | None:
    """The last value counts, as it does for the server."""
    values: list[str] = re.findall(rf" --{name}[ =]([^-\s]\S*)", arguments)
    return values[-1] if values else None
