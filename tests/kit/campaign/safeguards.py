"""Takes a safeguard out of this process, so that a test can see a campaign notice it.

As a program, it is `ckpttui` without the safeguard that its first argument names.
"""

import sys

from ckpttui.arbiter.round import Round
from ckpttui.control.checks import room
from ckpttui.control.execution import Execution
from ckpttui.control.helper_session import HelperSession
from ckpttui.helper.status import Option


def _do_nothing(*_, **__):
    return ()


_helper_options = HelperSession.options.fget
_NEVER_WAITING = property(lambda session: _helper_options(session) & ~Option.WAIT_FOR_ROOM)
_SAFEGUARDS = {
    # With only the check taken out, a restore would wait for room inside the process.
    "room check": [(room, "on_gpus", _do_nothing), (HelperSession, "options", _NEVER_WAITING)],
    "rollback": [(Execution, "_undo", _do_nothing)],
    "guard": [(HelperSession, "switch_guard", _do_nothing)],
    "eviction": [(Round, "_make_room", _do_nothing)],
}


def take_out(safeguard):
    for owner, name, replacement in _SAFEGUARDS[safeguard]:
        assert hasattr(owner, name)
        setattr(owner, name, replacement)


if __name__ == "__main__":
    from ckpttui.cli import main

    take_out(sys.argv.pop(1))
    main()
