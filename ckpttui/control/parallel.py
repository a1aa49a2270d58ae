"""Runs jobs at the same time, and never returns while one of them is still running."""

import threading
from collections.abc import Callable

MOST_AT_ONCE = 8  # of a group's members


def all_at_once(jobs: list[Callable[[], None]]) -> None:
    """Raises the first failure. Unlike an executor, it runs a job even if it gets no thread."""
    failures: list[Exception] = []

    def attempt(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as failure:
            failures.append(failure)

    threads, here = [], jobs[:1]
    for job in jobs[1:]:
        thread = threading.Thread(target=attempt, args=(job,))
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # no more threads are allowed
            here.append(job)
    for job in here:
        attempt(job)
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
