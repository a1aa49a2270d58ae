"""The text of systemd's units."""

import os
from collections.abc import Mapping, Sequence

SHARER = "ckpttui-share.service"

_SHARER = """\
# Made by `ckpttui service`, for /etc/systemd/system/ckpttui-share.service.
[Unit]
Description=Share GPUs: freeze idle CUDA processes, and thaw them when they have work
After=nvidia-persistenced.service
StartLimitIntervalSec=0

[Service]
{command}
SyslogIdentifier=ckpttui
# A stop wakes the sleepers. With this signal, a restart leaves them to the next sharer.
RestartKillSignal=SIGUSR1
# A freeze or a thaw runs in a process of its own, which must never be killed half-way.
KillMode=process
OOMPolicy=continue
OOMScoreAdjust=-500
TimeoutStopSec=10min
# Nobody wakes the sleepers while this is down, so it is started again whatever ended it.
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
"""


def sharer(command: Sequence[str], environment: Mapping[str, str]) -> str:
    return _SHARER.format(command=_command_lines(command, environment))


def _command_lines(command: Sequence[str], environment: Mapping[str, str]) -> str:
    words = (_quoted(word.replace("$", "$$")) for word in command)
    lines = (f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items())
    return f"{''.join(lines)}ExecStart={' '.join(words)}"


def _quoted(word: str) -> str:
    """One word of a unit file, in ASCII. systemd reads it back as exactly these bytes."""
    data = os.fsencode(word.replace("%", "%%"))
    text = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\x{x:02x}" for x in data)
    plain = text and all(char.isalnum() or char in "/._-=:,+" for char in text)
    return text if plain else f'"{text}"'
