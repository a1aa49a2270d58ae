"""Waits for the channel that a timed-out query asked for, shakes hands and closes it.

Standard input is the target's answer pipe. Ends when the target answers or exits.
"""

import os
import sys
from contextlib import ExitStack, suppress

from ckpttui.driver.peer import Peer
from ckpttui.driver.pipes import PAIR, Channel
from ckpttui.errors import DriverError
from ckpttui.model import ProcessId

if __name__ == "__main__" and os.fork() == 0:
    os.chdir("/")
    with ExitStack() as cleanup, suppress(DriverError, OSError):
        peer = Peer(ProcessId(*map(int, sys.argv[1:])), cleanup)
        Channel(peer, peer.read(0, PAIR.size, until=None), until=None)
