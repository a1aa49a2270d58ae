"""Like torchrun: it uses no GPU itself, and starts two trainers with DataLoader workers."""

import json
import sys
import time

from programs import assert_same_as_untouched, training

with training(workers=2) as first, training(workers=2) as second:
    print(json.dumps([first.pid, second.pid]), flush=True)
    sys.stdin.readline()
    time.sleep(1)
    for trainer in (first, second):
        assert_same_as_untouched(trainer, workers=2)
    print("same weights")
