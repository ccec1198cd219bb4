"""Worker threads. A compiled program and the compiler both release the GIL, so threads use every core."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from gradx.drivers.contexts import JaxSettings

Job = TypeVar("Job")


def run_jobs(
    work: Callable[[Job], Any],
    jobs: Iterable[Job],
    workers: int,
    halt: threading.Event | None = None,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Calls `work` on each job, and `tick` on this thread meanwhile.

    Once `halt` is set, no job is begun. An exception in any thread sets it, Ctrl-C included, and is raised
    here when the others have stopped. With no `workers`, this thread does the work.
    """
    halt = halt or threading.Event()
    queue, lock, settings = iter(jobs), threading.Lock(), JaxSettings.current()

    def take() -> Job | None:
        with lock:
            return None if halt.is_set() else next(queue, None)

    def worker() -> None:
        with settings.applied():
            while (job := take()) is not None:
                work(job)

    if not workers:
        while (job := take()) is not None:
            work(job)
            tick()
        return
    with ThreadPoolExecutor(workers, "gradx-worker") as pool:
        try:
            running = {pool.submit(worker) for _ in range(workers)}
            while running:
                ended, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                tick()
        finally:
            halt.set()
