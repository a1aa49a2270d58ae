"""A copy of the last config that a sharer could use.

A running sharer keeps its old settings when the file goes bad. With the copy, so does one that is
restarted meanwhile, whose sleepers would otherwise have nobody to wake them.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttui.settings.tomlfile import MAX_BYTES
from ckpttui.support import files, log, paths


def path_of_copy(config: Path) -> Path:
    name = hashlib.sha256(os.fsencode(config.absolute())).hexdigest()[:16]
    return paths.state_directory() / f"last-config-{name}.toml"


def latest_copy(configs: Iterable[Path]) -> Path | None:
    """The file that has gone bad need not be the one that was last used."""
    copies = filter(os.path.exists, map(path_of_copy, configs))
    return max(copies, key=os.path.getmtime, default=None)


@contextmanager
def kept_if_usable(config: Path) -> Iterator[None]:
    """Copies the file, unless the block that reads it raises or it changes meanwhile."""
    before = _content(config)
    yield
    copy = path_of_copy(config)
    try:
        if before is None:
            copy.unlink(missing_ok=True)
        elif before == _content(config):
            copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            files.replace(copy, before)
    except OSError as error:
        log.write(f"share: No copy of {config} was kept for a restart: {error}")


def _content(config: Path) -> bytes | None:
    """A pipe can be read only once, so it has none."""
    try:
        return files.read_text(config, MAX_BYTES).encode()
    except (OSError, ValueError):
        return None
