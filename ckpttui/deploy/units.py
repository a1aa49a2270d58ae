"""The text of systemd's units, and the one message that a sharer sends systemd."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

SHARER, LOADER = "ckpttui-share.service", "ckpttui-load.service"
WAKER = "ckpttui-wake.service"

_SHARER = """\
# Made by `ckpttui service`, for /etc/systemd/system/ckpttui-share.service.
[Unit]
Description=Share GPUs: freeze idle CUDA processes, and thaw them when they have work
Wants=ckpttui-wake.service
After=nvidia-persistenced.service ckpttui-wake.service
StartLimitIntervalSec=0

[Service]
# Until a sharer says that it runs, a stop would end it before it could wake anybody.
Type=notify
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
_WAKER = """\
# Made by `ckpttui service --install`.
[Unit]
Description=Wake the sleepers if ckpttui-share is stopped while its sharer is down
# That unit needs this one through crashes and restarts, and no longer once it has been stopped.
StopWhenUnneeded=yes

[Service]
Type=oneshot
RemainAfterExit=yes
{command}
SyslogIdentifier=ckpttui
# A thaw runs in a process of its own, which may have to wait for room.
KillMode=process
OOMPolicy=continue
"""
_LOADER = """\
# Made by `ckpttui service --install --load`.
[Unit]
Description=Load saved CUDA processes, asleep
After=ckpttui-share.service network.target remote-fs.target

[Service]
Type=oneshot
RemainAfterExit=yes
{command}
SyslogIdentifier=ckpttui
# The processes that it has loaded live on, even if another load fails.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=multi-user.target
"""


def sharer(command: Sequence[str], environment: Mapping[str, str]) -> str:
    return _SHARER.format(command=_command_lines(command, environment))


def waker(command: Sequence[str], environment: Mapping[str, str]) -> str:
    return _WAKER.format(command=_command_lines(command, environment, "ExecStop"))


def loader(command: Sequence[str], environment: Mapping[str, str]) -> str:
    return _LOADER.format(command=_command_lines(command, environment))


def report_ready() -> None:
    """Does nothing unless systemd waits for it."""
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"READY=1", re.sub("^@", "\0", address))


def _command_lines(
    command: Sequence[str], environment: Mapping[str, str], key: str = "ExecStart"
) -> str:
    words = (_quoted(word.replace("$", "$$")) for word in command)
    lines = (f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items())
    return f"{''.join(lines)}{key}={' '.join(words)}"


def _quoted(word: str) -> str:
    """One word of a unit file, in ASCII. systemd reads it back as exactly these bytes."""
    data = os.fsencode(word.replace("%", "%%"))
    text = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\x{x:02x}" for x in data)
    plain = text and all(char.isalnum() or char in "/._-=:,+" for char in text)
    return text if plain else f'"{text}"'
