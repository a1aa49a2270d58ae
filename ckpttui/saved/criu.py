"""Finds and runs `criu`, and puts its failures into plain words."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ckpttui.errors import Refused, StepFailed
from ckpttui.host.procfs import own_pid
from ckpttui.saved import connections, terminals
from ckpttui.saved.manifest import Surroundings
from ckpttui.saved.namespaces import OURS, Namespace
from ckpttui.support import log

SHARED_MEMORY = Path("/dev/shm")
HOW_TO_GET = "Install CRIU 4.2 or later; in a checkout, scripts/fetch-criu gets it"
_SHARED_ARCHIVE = "shared-memory.tar"
_LINKS = "link_remap.*"  # CRIU gives these temporary names to files that were unlinked.
_HOOK = Path(__file__).with_name("keep-shared-memory")
_OLDEST = (4, 0)
# From this kernel on, an older CRIU fails on every socket.
_NEW_KERNEL, _OLDEST_FOR_NEW_KERNEL = (6, 16), (4, 2)
# CRIU calls it an error when it cannot raise its own limits, and then goes on.
_ERROR = re.compile(r"Error \([^)]*\): (?!rlimit: )(.*)")
_LOG_LINES_KEPT = 40
_PID_TAKEN = re.compile(
    r"Can't fork for \d+: File exists|do not match expected|create a thread: -17"
)
_REMEDIES = {
    r"No space left|quota exceeded": "Make room on that disk",
    r"Address already in use": "Another program has its port. End that one first",
    r"link remap.*File exists": f"If no other save or load runs, remove {_LINKS} beside that file",
    r"bad (size|build-ID|mode)": "That file has changed since the save. Put it back, or save again",
    r"Can't open file|No such file": "Put that file back as it was at the save, or save again",
    r"External socket|half of stream": "Close its socket to a program outside its tree",
    r"Operation not permitted": "In a container, CRIU needs --privileged",
}


class Unusable(Refused):
    """There is no CRIU here that can be used. The remedy is `HOW_TO_GET`."""


class PidTaken(StepFailed):
    """Nothing was restored, because a process or thread had a pid that the tree needs."""


class Criu(NamedTuple):
    path: str
    version: str
    namespace: Namespace = OURS  # It runs there.

    def dump(
        self, pid: int, directory: Path, surroundings: Surroundings, shared_names: Iterable[str]
    ) -> None:
        """Dumps the tree and leaves it running, also on failure. Raises `StepFailed`."""
        options = ["--tree", str(own_pid(pid)), "--leave-running", "--link-remap"]
        options += ["--skip-in-flight", "--ghost-limit", "1G", "--action-script", str(_HOOK)]
        options += ["--shell-job"] if surroundings.has_terminal else []
        for stream in surroundings.streams:
            if stream.key.startswith(b"socket:"):
                options += ["--external", os.fsdecode(stream.key).replace("socket:", "unix")]
        with tempfile.NamedTemporaryFile() as names:
            names.write(b"".join(os.fsencode(f"./{name}\0") for name in shared_names))
            names.flush()
            variables = {
                "CKPTTUI_SHARED_NAMES": names.name,
                "CKPTTUI_SHARED_ARCHIVE": _SHARED_ARCHIVE,
            }
            self._run("dump", directory, surroundings, options, variables=variables)
        if surroundings.has_internal_tcp:
            connections.close_external(directory)
        if surroundings.has_terminal:
            terminals.replace_by_file(directory)

    def restore(
        self, directory: Path, surroundings: Surroundings, fds: Mapping[bytes, int]
    ) -> None:
        """Restores the tree, with `fds` in place of the files so named. Raises `StepFailed`."""
        options = ["--restore-detached"]
        for key, fd in fds.items():
            options += ["--inherit-fd", f"fd[{fd}]:{os.fsdecode(key)}"]
        unpack = ["tar", "--extract", "--skip-old-files", "--numeric-owner", "--file"]
        unpack += [str(directory / _SHARED_ARCHIVE), "--directory", str(SHARED_MEMORY)]
        links = [each for each in saved_shared_files(directory) if each.match(_LINKS)]
        new_links = [each for each in links if not each.exists()]
        try:
            if (done := subprocess.run(unpack, capture_output=True, errors="replace")).returncode:
                raise StepFailed(f"Its files in {SHARED_MEMORY} cannot be put back: {done.stderr}")
            self._run("restore", directory, surroundings, options, tuple(fds.values()))
        finally:
            for link in new_links:  # A link that stayed would make a later save fail.
                link.unlink(missing_ok=True)

    def _run(
        self,
        verb: str,
        directory: Path,
        surroundings: Surroundings,
        options: list[str],
        fds: Sequence[int] = (),
        variables: Mapping[str, str] = {},
    ) -> None:
        with (
            tempfile.TemporaryDirectory() as work,
            open(f"{work}/output.log", "wb") as output,
            ExitStack() as cleanup,
        ):
            images = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, images)
            command = [self.path, verb, "--images-dir", f"/proc/self/fd/{images}"]
            command += ["--work-dir", work]
            # No plugin is loaded, because CRIU's CUDA plugin would freeze and thaw on its own.
            command += ["--no-default-config", "--libdir", work, "--log-file", "criu.log"]
            command += ["--file-locks", "--manage-cgroups=ignore", "--network-lock", "skip"]
            command += ["--tcp-established" if surroundings.has_internal_tcp else "--tcp-close"]
            if not surroundings.leads_session:
                command.append("--shell-job")
            # CRIU gets its own session, because a signal that ends it half-way can end the tree.
            code = subprocess.call(
                self.namespace.command([*command, *options]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(images, *fds),
                env={**os.environ, **variables},
                start_new_session=True,
                umask=0o077,
            )
            if code:
                texts = (path.read_text(errors="replace") for path in Path(work).glob("*.log"))
                said = "".join(texts)
                failure = PidTaken if _PID_TAKEN.search(said) else StepFailed
                raise failure(_explain(verb, code, said))


def find() -> Criu:
    """Finds CRIU. Raises `Unusable` if it is missing or does not work with this kernel."""
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    if not (path := shutil.which("criu", path=search_path)):
        raise Unusable("CRIU is not installed")
    try:
        output = subprocess.check_output([path, "--version"], errors="replace", timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        raise Unusable(f"{path} does not run: {error}") from None
    if not (version := re.search(r"Version: (\d+\.\d+\S*)", output)):
        raise Unusable(f"{path} does not tell its version")
    kernel = os.uname().release
    oldest = _OLDEST_FOR_NEW_KERNEL if _release(kernel) >= _NEW_KERNEL else _OLDEST
    if _release(version[1]) < oldest:
        raise Unusable(f"CRIU {version[1]} is too old for ckpttui on Linux {kernel}")
    return Criu(path, version[1])


def saved_tids(directory: Path) -> tuple[int, ...]:
    return tuple(sorted(int(path.stem[len("core-") :]) for path in directory.glob("core-*.img")))


def saved_shared_files(directory: Path) -> list[Path]:
    with tarfile.open(directory / _SHARED_ARCHIVE) as archive:
        return [SHARED_MEMORY / name for name in archive.getnames()]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _explain(verb: str, code: int, output: str) -> str:
    for line in output.splitlines()[-_LOG_LINES_KEPT:]:
        log.write(f"criu {verb}: {line}")
    errors = _ERROR.findall(output) or [f"It exited with {code}"]
    rest = f"The end of its log is in {log.path()}"
    for error in errors:
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, error):
                return f"CRIU says: {error.rstrip('.')}. {remedy}. {rest}"
    return f"CRIU says: {errors[0].rstrip('.')}. {rest}"


def name_of(path: str | bytes) -> bytes:
    """What CRIU calls the file at this absolute path, for giving a restore another in its place."""
    return os.fsencode(path).removeprefix(b"/")
