"""A program of ours that takes JSON orders, one a line, and ends when its input closes."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckpttui.errors import CkpttuiError
from ckpttui.support.py310 import Self


class Child:
    def __init__(
        self, command: Sequence[str], spec: object, environment: Mapping[str, str] | None = None
    ) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
            start_new_session=True,
        )
        try:
            self.greeting = self._exchange(spec)
        except BaseException:
            self.close()
            raise
        self.pid: int = self.greeting["pid"]

    def order(self, do: str, **details: object) -> Any:
        return self._exchange({"do": do, **details})

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, message: object) -> Any:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        answer = json.loads(line) if line else {"error": "a helper process has exited"}
        if isinstance(answer, dict) and "error" in answer:
            raise CkpttuiError(answer["error"])
        return answer
