"""Waiting for a frozen process to have work."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import cli, eventually

from ckpttui.helper.status import GuardState, StatusPage
from ckpttui.host import procfs

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture
def sleeper(rig):
    job = rig.start()
    cli("freeze", job.pid)
    return job


def open_pages():
    return [x for x in procfs.open_files(os.getpid()).values() if "ckpttui-boost-status" in x]


def mapped_pages():
    return [x for x in procfs.mappings(os.getpid()) if "ckpttui-boost-status" in x.path]


def test_waits_hold_no_file_descriptor_and_all_end_on_work(sleeper):
    with ThreadPoolExecutor(20) as pool, ExitStack() as cleanup:
        pages = [cleanup.enter_context(StatusPage.find(sleeper.pid)) for _ in range(20)]
        assert len(open_pages()) == 20
        waits = [pool.submit(page.await_work, 100) for page in pages]
        eventually(lambda: not open_pages())
        assert not any(wait.done() for wait in waits)
        sleeper.order("keep calling", names=["cuLaunchKernel"], interval=1)
        assert all(wait.result() for wait in waits)
        assert pages[0].await_work(0) and pages[0].read_guard().state == GuardState.ON
    assert not open_pages() and not mapped_pages()


@pytest.mark.parametrize("ending", [StatusPage.cancel_wait, StatusPage.close])
def test_another_thread_ends_one_wait_whenever_it_comes(sleeper, ending):
    with ThreadPoolExecutor(2) as pool, StatusPage.find(sleeper.pid) as other:
        other_wait = pool.submit(other.await_work, float("inf"))
        for delay in range(100):
            with StatusPage.find(sleeper.pid) as page:
                wait = pool.submit(page.await_work, float("inf"))
                threading.Event().wait(delay * 5e-6)
                ending(page)
                assert wait.result() is False and page.await_work(float("inf")) is False
        assert not other_wait.done()
    assert not open_pages() and not mapped_pages()


def test_a_page_that_has_shrunk_is_an_error_and_no_crash(sleeper):
    (fd,) = (fd for fd, path in procfs.open_files(sleeper.pid).items() if "boost-status" in path)
    with StatusPage(sleeper.pid, fd) as page:
        os.truncate(f"/proc/{sleeper.pid}/fd/{fd}", 0)
        with pytest.raises(OSError, match="Bad address"):
            page.await_work(100)
