"""Counts a sharer's switches while RAM runs short, the disk fills, and clients and workers die.

The programs are the caller's, and so is the check of their results. A switch is one sleeper's
return, on a card that is too small for all of them.
"""

import errno
import os
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
from helpers import in_background, start_cli

from ckpttui.helper.status import StatusPage
from ckpttui.support.text import MIB

TERMS = ("--turn", "0.1s", "--quiet", "0.05s", "--no-notice")
_LONGEST_STALL = 60
_MOST_SECONDS_FOR_A_SPILL, _SECONDS_OF_FULL_DISK = 3, 0.7
_COMMANDS = (("park", "--wake"), ("freeze", "--wake"), ("thaw", "--wait"))


@contextmanager
def small_file_system(size):
    """Yields the directory that it is mounted on. It needs root."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:
        image, directory = f"{parent}/image", f"{parent}/mounted"
        os.mkdir(directory)
        with open(image, "wb") as file:
            file.truncate(size)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-O", "^has_journal", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, directory], check=True)
        try:
            yield directory
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def filled(directory, leave=0):
    """Takes the disk's room. With nothing to leave, it goes on until the disk refuses."""
    found = os.statvfs(directory)
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            count = found.f_bavail * found.f_frsize - leave if leave else 1 << 40
            os.posix_fallocate(file.fileno(), 0, max(1, count))
        except OSError as error:
            assert error.errno == errno.ENOSPC
        yield


def kill_part_way(chance, *arguments):
    """Kills the command, and half of the time its worker too."""
    with start_cli(*arguments) as client:
        time.sleep(chance.uniform(0.1, 0.5))
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(client.pid).children() if chance.random() < 0.5 else ():
                worker.kill()
        client.kill()


def statuses(pids):
    for pid in pids:
        page = StatusPage.find(pid)
        assert page, f"{pid} has died"
        with page:
            yield page.read()


class ManySwitches:
    def __init__(self, sharer, work, ram_squeezed, disk_filled):
        """`work` has, for each pid, a function that is called again and again, or `None`.

        The other two return context managers.
        """
        self._sharer, self._work, self._pids = sharer, work, list(work)
        self._ram_squeezed, self._disk_filled = ram_squeezed, disk_filled
        self._chance, self._ended = random.Random(0), threading.Event()
        self._log_start, self._written_before = len(sharer.said()), self._written_bytes()
        self._began = self._counted_at = self._switched_at = time.monotonic()
        self._clients = []
        self.counts = Counter()

    def run(self, switches, seconds, seconds_of_calm):
        """Goes on until there have been that many and a page has gone to disk, or time is up."""
        self._clients = [in_background(self._keep_asking, x) for x in self._work.values() if x]
        self._switches, self._deadline = switches, self._began + seconds
        try:
            while not self._is_over():
                self._disturb()
                self._watch(seconds_of_calm, self._is_over)
                print(self.summary(), flush=True)
        finally:
            self._ended.set()

    def await_answers(self):
        for client in self._clients:
            client.result(timeout=120)

    def summary(self):
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.items())
        return f"In {self._counted_at - self._began:.0f} s: {counts}"

    def assert_enough(self):
        assert self.counts["switches"] >= self._switches, self.summary()
        assert self.counts["parks"] and self.counts["MiB to disk"], self.summary()

    def _is_over(self):
        is_enough = self.counts["switches"] >= self._switches and self.counts["MiB to disk"]
        return is_enough or time.monotonic() > self._deadline

    def _disturb(self):
        with self._ram_squeezed():
            before = self.counts["MiB to disk"]
            self._watch(_MOST_SECONDS_FOR_A_SPILL, lambda: self.counts["MiB to disk"] > before)
            with self._disk_filled():
                self.counts["full disks"] += 1
                self._watch(_SECONDS_OF_FULL_DISK)
        for worker in psutil.Process(self._sharer.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if self._chance.random() < 0.5:
                    worker.kill()
                    self.counts["workers killed"] += 1
        for arguments in _COMMANDS:
            kill_part_way(self._chance, *arguments, self._chance.choice(self._pids))
            self.counts["clients killed"] += 1

    def _keep_asking(self, ask):
        while not self._ended.is_set():
            ask()

    def _watch(self, seconds, until=lambda: False):
        end = time.monotonic() + seconds
        while True:
            self._count()
            if time.monotonic() > end or until():
                return
            time.sleep(0.1)

    def _count(self):
        assert self._sharer.process.poll() is None, "the sharer has exited"
        for client in (each for each in self._clients if each.done()):
            client.result()
        said, now = self._sharer.said()[self._log_start :], time.monotonic()
        self._counted_at = now
        if said.count(" Thawed ") > self.counts["switches"]:
            self._switched_at = now
        assert now < self._switched_at + _LONGEST_STALL, f"No more switches. {self.summary()}"
        for name, verb in (("switches", "Thawed"), ("parks", "Parked"), ("freezes", "Froze")):
            self.counts[name] = said.count(f" {verb} ")
        self.counts["MiB to disk"] = (self._written_bytes() - self._written_before) // MIB

    def _written_bytes(self):
        return sum(each.store.bytes_to_disk for each in statuses(self._pids))
