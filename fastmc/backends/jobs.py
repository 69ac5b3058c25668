"""Runs many independent jobs on threads or Dask, and yields their results as they finish."""

import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from itertools import islice
from typing import NamedTuple, Protocol

lazy from distributed import Client, Future, as_completed

from ..kernels.user_functions import STOP_REQUEST, StopRequest
from .executor import Executor
lazy from .cluster import DaskTaskGroup

_POLL_SECONDS = 0.1
# A chunk of jobs is one Dask task, whose overhead is about a millisecond.
_MAX_CHUNK_JOBS, _MAX_CHUNK_EPISODES = 256, 2_000_000


class Runnable[Output](Protocol):
    """A configuration of a sweep, or a candidate of a race."""

    @property
    def episode_count(self) -> int:
        """The number of episodes in one run."""

    def run(self, seed: int, executor: Executor) -> Output:
        """Run once with `seed` on `executor`."""


class Job(NamedTuple):
    """One run of one configuration."""

    key: str
    configuration_index: int
    run: int
    seed: int


type JobResults[Output] = list[tuple[Job, Output | Exception]]


def run_jobs[Output](
    configurations: Sequence[Runnable[Output]], jobs: list[Job], executor: Executor
) -> Generator[JobResults[Output]]:
    """Run `jobs`, which index `configurations`, and yield batches of results in any order.

    A ValueError or MemoryError is yielded as its job's result.
    """
    if executor.client is None:
        return _run_on_threads(configurations, jobs, executor)
    return _run_on_dask(configurations, jobs, executor.client, executor.device)


def _run_job[Output](
    configurations: Sequence[Runnable[Output]], job: Job, executor: Executor
) -> tuple[Job, Output | Exception]:
    try:
        return job, configurations[job.configuration_index].run(job.seed, executor)
    except (ValueError, MemoryError) as error:
        return job, error


def _run_on_threads[Output](
    configurations: Sequence[Runnable[Output]], jobs: list[Job], executor: Executor
) -> Generator[JobResults[Output]]:
    """Give each thread whole jobs. If `jobs` are few, each also runs its blocks in parallel."""
    queue = iter(jobs)
    stop = threading.Event()
    thread_count = executor.threads
    threads_per_job = min(-(-2 * thread_count // len(jobs)), thread_count)
    results: JobResults[Output] = []

    def consume_queue() -> None:
        STOP_REQUEST.set(stop)
        for job in queue:
            if stop.is_set():
                raise CancelledError
            job_executor = Executor(threads_per_job, device=executor.device, stop=stop)
            results.append(_run_job(configurations, job, job_executor))

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            running = {pool.submit(consume_queue) for _ in jobs[:thread_count]}
            while running:
                done, running = wait(running, _POLL_SECONDS)
                result_count = len(results)  # Other threads may append more meanwhile.
                yield results[:result_count]
                del results[:result_count]
                for worker in done:
                    worker.result()
        finally:
            stop.set()


def _run_chunk[Output](
    configurations: Sequence[Runnable[Output]], stop: StopRequest, chunk: list[Job], device: str
) -> JobResults[Output]:
    """On a Dask worker, run the jobs of `chunk` in turn on one thread."""
    return [_run_job(configurations, job, Executor(1, device=device, stop=stop)) for job in chunk]


def _run_on_dask[Output](
    configurations: Sequence[Runnable[Output]], jobs: list[Job], client: Client, device: str
) -> Generator[JobResults[Output]]:
    """Run `jobs` in chunks. `configurations` is one pickle, which holds each MDP only once."""

    def submit_chunks(tasks: DaskTaskGroup[JobResults[Output]]) -> Iterator[Future]:
        start = episode_count = 0
        for stop, job in enumerate(jobs, 1):
            episode_count += configurations[job.configuration_index].episode_count
            max_jobs = min(len(jobs) / (2 * tasks.count_slots()), _MAX_CHUNK_JOBS)
            is_full = stop - start >= max_jobs or episode_count >= _MAX_CHUNK_EPISODES
            if is_full or stop == len(jobs):
                yield tasks.submit(jobs[start:stop], device)
                start, episode_count = stop, 0

    tasks: DaskTaskGroup[JobResults[Output]]
    with DaskTaskGroup(client, _run_chunk, configurations) as tasks:
        futures = submit_chunks(tasks)
        completed = as_completed(loop=client.loop)
        while True:
            free_slots = max(4 * tasks.count_slots() - len(tasks.running), 0)
            completed.update(list(islice(futures, free_slots)))
            if not tasks.running:
                return
            yield [result for chunk in tasks.gather(completed.next_batch()) for result in chunk]
