"""For the programs beside this file: a sharer may refuse memory while RAM and disk are full."""

import time


def repeater(is_patient):
    """Returns a function that calls an action, and repeats it while it is out of GPU memory."""

    def call(action, *arguments):
        while True:
            try:
                return action(*arguments)
            except Exception as error:
                if not (is_patient and "outofmemory" in repr(error).lower().replace(" ", "")):
                    raise
            time.sleep(0.2)

    return call
