"""A batch job that drains on Ctrl-C: `python batch_job.py OUTPUT_DIRECTORY [COUNT]`.

Each item is computed in a worker process and compressed by `gzip`, two items at a time. The first
Ctrl-C or SIGTERM lets the items under way finish, for at most ten seconds, and a second one stops
them. Either way no half-written file is left, and the next run goes on where this one ended.
"""

import hashlib
import multiprocessing
import sys
from pathlib import Path

from stopcard import DeadlineBudget, check
from stopcard.integrations import subprocess
from stopcard.integrations.executors import ProcessPoolExecutor, ThreadPoolExecutor
from stopcard.integrations.signals import on_signal


def compute(number: int) -> bytes:
    """Runs in a worker process, where `check` hears of the item's budget and of the shutdown."""
    digest = str(number).encode()
    for _ in range(100):
        check()
        digest = hashlib.pbkdf2_hmac("sha256", digest, b"batch", 1000)
    return digest.hex().encode()


def make(path: Path, number: int, processes: ProcessPoolExecutor) -> None:
    with DeadlineBudget(60, name=path.name) as budget:
        with budget.stage("compute"):
            data = processes.submit(compute, number).result()
        with budget.stage("compress"):
            packed = subprocess.run(["gzip"], input=data, capture_output=True, check=True).stdout
        with budget.commit(grace=5):
            path.with_suffix(".tmp").write_bytes(packed)
            path.with_suffix(".tmp").replace(path)


def main(directory: Path, count: int) -> None:
    directory.mkdir(exist_ok=True)
    spawn = multiprocessing.get_context("spawn")  # a process with threads should not fork
    with (
        on_signal(grace=10) as shutdown,
        ProcessPoolExecutor(2, spawn) as processes,
        ThreadPoolExecutor(2) as threads,
    ):

        def ensure(number: int) -> bool:
            path = directory / f"{number}.gz"
            if not path.exists() and not shutdown.draining.requested:
                make(path, number, processes)
                sys.stdout.write(f"made {path.name}\n")
                sys.stdout.flush()
            return path.exists()

        done = sum(threads.map(ensure, range(count)))
    print(f"{done} of {count} done")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200)
