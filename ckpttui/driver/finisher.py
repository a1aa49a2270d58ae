"""Reads the late answer to a query that timed out, so that no later client gets it.

If that answer offers a channel, this completes the handshake and closes the channel. Standard input
is the target's answer pipe. The program ends when the target answers or exits.
"""

import os
import sys
from contextlib import ExitStack, suppress

import msgspec

from ckpttui.driver.dialects import Dialect
from ckpttui.driver.peer import Peer
from ckpttui.driver.pipes import PAIR, Channel, dialect_of
from ckpttui.errors import DriverError
from ckpttui.model import Target

if __name__ == "__main__" and os.fork() == 0:
    os.chdir("/")
    target = msgspec.json.decode(sys.argv[1], type=Target)
    with ExitStack() as cleanup, suppress(DriverError, OSError):
        peer = Peer(target, cleanup)
        answer = peer.read(0, PAIR.size, until=None)
        if dialect_of(target) is Dialect.CHANNELS:
            Channel(peer, answer, until=None)
