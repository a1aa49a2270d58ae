"""A real terminal for the tests to type into."""

import os
import shlex
import subprocess

import psutil
import pytest
from helpers import command, eventually


class Tmux:
    def __init__(self, directory):
        self._socket = f"{directory}/socket"

    def __call__(self, *arguments, check=True):
        line = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *arguments]
        return subprocess.run(line, capture_output=True, encoding="utf-8", check=check).stdout

    def start(self, *arguments):
        return self.run(f"exec {shlex.join(command(*arguments))}")

    def run(self, line):
        self("new-session", "-d", "-x100", "-y30", line)
        return psutil.Process(int(self("display-message", "-p", "#{pane_pid}")))

    def press(self, key, until):
        self("send-keys", key)
        self.wait_for(until)

    def wait_for(self, words):
        try:
            eventually(lambda: words in self("capture-pane", "-p"))
        except AssertionError:
            pytest.fail(f"{words!r} never came:\n{self('capture-pane', '-p')}")
