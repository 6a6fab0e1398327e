"""Run one job per input, locally or on Dask, with isolated failures and resumable results."""

import hashlib
import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import (
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import active_children, get_context
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from calib_perception.bags.recording import Recording
from calib_perception.errors import InputError, RuntimeFailure, RuntimeUnavailableError
from calib_perception.offline.inputs import open_input
from calib_perception.utils.files import sync_to_disk

log = logging.getLogger(__name__)

_MAX_PROCESS_COUNT = 256
_CONNECT_TIMEOUT_S = 10


@contextmanager
def open_executor(process_count: int, cluster_address: str | None) -> Iterator[Executor | None]:
    """Yield an executor on a Dask cluster or local processes, or None to run in this process."""
    if not 1 <= process_count <= _MAX_PROCESS_COUNT:
        raise InputError(f"--jobs must be from 1 to {_MAX_PROCESS_COUNT}, not {process_count}")
    if cluster_address:
        with _connect_to_cluster(cluster_address) as client:
            if not client.nthreads():
                log.warning("waiting for a worker to join the cluster at %s", cluster_address)
            yield client.get_executor(pure=False)
    elif process_count > 1:
        with _ProcessPerJobExecutor(process_count) as executor:
            yield executor
    else:
        yield None


def _connect_to_cluster(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from None


class _ProcessPerJobExecutor(Executor):
    """Spawns a CPU-pinned process per job, since one killed worker would break a shared pool."""

    def __init__(self, process_count: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self._free_core_sets: SimpleQueue[list[int]] = SimpleQueue()
        for index in range(process_count):
            self._free_core_sets.put(cores[index % len(cores) :: process_count])
        self._threads = ThreadPoolExecutor(process_count)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        return self._threads.submit(self._run_in_process, function, *arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Cancel the pending jobs, and terminate the running ones."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in active_children():
            process.terminate()
        self._threads.shutdown(wait)

    def _run_in_process(self, function: Callable[..., Any], *arguments: Any) -> Any:
        cores = self._free_core_sets.get()
        try:
            with ProcessPoolExecutor(1, get_context("spawn"), _initialize_worker, (cores,)) as pool:
                return pool.submit(function, *arguments).result()
        finally:
            self._free_core_sets.put(cores)


def _initialize_worker(cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers


class ResultCache:
    """Pickled job results, valid only for the same `arguments`, files and package source."""

    def __init__(self, directory: Path, arguments: str, files: list[Path]) -> None:
        self.directory, package = directory, Path(__file__).parents[1]
        files = [*files, package / "models", *sorted(package.rglob("*.py"))]
        self._run_key = arguments + "".join(map(_compute_fingerprint, files))
        status = directory.stat() if directory.exists() else None
        if status and (status.st_uid != os.getuid() or status.st_mode & 0o22):
            raise InputError(f"{directory} is writable by other users, so unpickling is unsafe")

    def create_directory(self) -> None:
        """Create the directory, accessible only to this user."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)

    def load_result(self, input_path: Path, output_path: Path | None) -> Any:
        """Return a job's result, or None if it has none or its output has been deleted."""
        if not (output_path or input_path).exists():
            return None
        path = self._get_result_path(input_path, output_path)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def save_result(self, input_path: Path, output_path: Path | None, result: object) -> None:
        """Store a job's result atomically."""
        temporary_path = self.directory / "unfinished.result"
        temporary_path.write_bytes(pickle.dumps(result))
        sync_to_disk(temporary_path)
        temporary_path.replace(self._get_result_path(input_path, output_path))

    def delete_results(self) -> None:
        """Delete the results, and the directory unless it holds other files."""
        for path in self.directory.glob("*.result"):
            path.unlink()
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        """Remove the directory if it is empty."""
        with suppress(OSError):
            self.directory.rmdir()

    def _get_result_path(self, input_path: Path, output_path: Path | None) -> Path:
        key = os.fsencode(f"{self._run_key}{_compute_fingerprint(input_path)}{output_path}")
        return self.directory / f"{hashlib.sha256(key).hexdigest()}.result"


def _compute_fingerprint(path: Path) -> str:
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    return repr([str(path), *((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files)])


T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job(Generic[T]):
    """A picklable function to call on one input, and the path that it writes, if any."""

    input_path: Path
    function: Callable[[Recording], T]
    output_path: Path | None = None


def run_jobs(
    jobs: Sequence[Job[T]],
    executor: Executor | None,
    cache: ResultCache | None,
    open_recording: Callable[[Path], Recording] = open_input,
) -> dict[Job[T], T | Exception]:
    """Run the jobs that are not in `cache`, and return every job's result or error, in order."""
    results: dict[Job[T], T | Exception] = {}
    for job in jobs:
        if cache and (cached := cache.load_result(job.input_path, job.output_path)) is not None:
            results[job] = cached
    if results:
        log.info("resuming with %d of %d inputs done", len(results), len(jobs))
    pending = [job for job in jobs if job not in results]
    done = _run_on_workers(pending, executor) if executor else _run_locally(pending, open_recording)
    for job, result in tqdm(done, "inputs", len(pending), disable=len(pending) < 2, delay=2):
        results[job] = result
        if cache and isinstance(result, Exception):
            log.warning("skipping %s: %s", job.input_path, result)
        elif cache:
            cache.save_result(job.input_path, job.output_path, result)
    return {job: results[job] for job in jobs}


def combine_errors(
    errors: Mapping[Path, Exception], input_count: int, suffix: str = ""
) -> Exception:
    """Combine the inputs' errors into one, which is an InputError if all of them are."""
    if input_count == 1:
        return next(iter(errors.values()))
    lines = "".join(f"\n  {path}: {error}" for path, error in errors.items())
    is_input_error = all(isinstance(error, InputError) for error in errors.values())
    error_type = InputError if is_input_error else RuntimeFailure
    return error_type(f"{len(errors)} of {input_count} inputs failed:{lines}{suffix}")


def _run_locally(
    jobs: list[Job[T]], open_recording: Callable[[Path], Recording]
) -> Iterator[tuple[Job[T], T | Exception]]:
    for job in jobs:
        try:
            yield job, job.function(open_recording(job.input_path))
        except RuntimeUnavailableError:
            raise
        except (InputError, RuntimeFailure, OSError) as error:
            yield job, error


def _run_on_workers(
    jobs: list[Job[T]], executor: Executor, is_retry: bool = False
) -> Iterator[tuple[Job[T], T | Exception]]:
    """A job whose worker died is retried alone, since a concurrent job may have been the cause."""
    futures = {executor.submit(_execute_job, job, Path.cwd()): job for job in jobs}
    jobs_to_retry = []
    for future in as_completed(futures):
        job = futures.pop(future)
        try:
            result, log_entries = future.result()
        except (InputError, RuntimeFailure) as error:
            yield job, error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if is_retry:
                yield job, RuntimeFailure(f"its worker failed twice, the last time with {cause}")
            else:
                log.warning("%s will be retried, after %s", job.input_path, cause)
                jobs_to_retry.append(job)
        else:
            for level, text in log_entries:
                log.log(level, "%s", text)
            yield job, result
    for job in jobs_to_retry:
        yield from _run_on_workers([job], executor, is_retry=True)


def _execute_job(job: Job[T], working_directory: Path) -> tuple[T, list[tuple[int, str]]]:
    """Run `job` on a worker, and return its result and the level and text of its log records."""
    logger, handler = logging.getLogger("calib_perception"), _ThreadLogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        recording = open_input(absolute_path := working_directory / job.input_path)
        # A drive is named by its path as the user typed it.
        recording.name = os.fspath(job.input_path / Path(recording.name).relative_to(absolute_path))
        return job.function(recording), handler.entries
    finally:
        logger.removeHandler(handler)


class _ThreadLogHandler(logging.Handler):
    """Collects only the creating thread's records, since a Dask worker may run several jobs."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[int, str]] = []
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self.entries.append((record.levelno, record.getMessage()))
