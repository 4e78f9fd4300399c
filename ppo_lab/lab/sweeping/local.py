"""Jobs in processes of this machine. Each run has its own, forked from one that has done the imports."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ppo_lab.core.errors import UsageError
from ppo_lab.lab.signals import stopping_on_signals
from ppo_lab.lab.sweeping.jobs import BUSY, Job, News, carry_out
from ppo_lab.storage.config import FolderInUse
from ppo_lab.storage.run_folder import RunFolder

_WAIT_SECONDS = 0.5
_PRELOADED = ["ppo_lab.lab.running", "ppo_lab.engines.kernels.engine", "torch._dynamo"]


def run_here(jobs: list[Job], at_once: int, cores: int) -> Iterator[News]:
    """A run that another sweep is training goes to the end of the queue, and is waited for at its next turn."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload(_PRELOADED)
    put_off: set[Job] = set()
    threads, waiting = max(1, cores // min(at_once, len(jobs))), jobs[::-1]
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(job, threads, job in put_off, theirs))
                process.start()
                theirs.close()
                running[ours] = job, process
            wait([*running, *(process.sentinel for _, process in running.values())])
            for pipe, (job, process) in list(running.items()):
                if (news := _news(job, process, pipe)) is not None:
                    if news.steps is None:
                        process.join()
                        del running[pipe]
                        pipe.close()
                    if news.error == BUSY:
                        put_off.add(job)
                        waiting.insert(0, job)
                    else:
                        yield news
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()


def log_of(job: Job) -> Path:
    return job.folder.with_name(f"{job.folder.name}.log")


def _news(job: Job, process: Any, pipe: Connection) -> News | None:
    alive = process.is_alive()
    with suppress(EOFError, BrokenPipeError):  # Windows reports a closed pipe by the second
        if pipe.poll():
            return News(job, *pipe.recv())
        if alive:
            return None
    process.join()
    code = process.exitcode
    return News(
        job,
        None,
        f"Its process was killed by {signal.Signals(-code).name}." if code < 0 else f"Its process exited with {code}.",
    )


def _child(job: Job, threads: int, waits: bool, pipe: Connection) -> None:
    if hasattr(os, "setpgid"):  # a Ctrl-C reaches the sweep alone, which passes it on once
        os.setpgid(0, 0)
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    with log_of(job).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())

    def report(steps: int) -> None:
        try:
            pipe.send((steps, None))
        except OSError:  # the sweep is gone: save, and go too
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with stopping_on_signals():
            while (locked := _is_locked(job.folder)) and waits:
                report(0)
                time.sleep(_WAIT_SECONDS)
            error = BUSY if locked else carry_out(job, threads, report)
    except KeyboardInterrupt:
        error = "It was interrupted."
    with suppress(OSError):
        pipe.send((None, error))


def _is_locked(folder: Path) -> bool:
    try:
        with RunFolder(folder).held() if folder.is_dir() else nullcontext():
            return False
    except UsageError as error:  # any other is for the run itself to report
        return isinstance(error, FolderInUse)
