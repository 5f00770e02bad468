"""Randomly timed stops of real libraries under `patch_blocking`. It fails if any does harm."""

import argparse
import itertools
import logging
import sys
import time

import pytest

from stopcard.patching import patch_blocking
from tests.benchmarks.timing import row, show, table
from tests.patching.libraries.soak import SOAKED, THREADS, soak
from tests.patching.libraries.uses import POOL, Ports, loopback_only

STOPS = 10_000


def main(names=SOAKED, wanted=STOPS):
    table(
        f"Random stops, with {THREADS} threads on a pool of {POOL}",
        *("library", "by", "stops", "right answers", "faults", "time"),
    )
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # it logs a stopped reset
    harmed = []
    with loopback_only(), Ports() as ports, patch_blocking():
        for name, by in itertools.product(names, ["deadline", "cancel"]):
            start = time.perf_counter()
            try:
                faults = soak(name, ports, wanted, by)
            except pytest.skip.Exception as reason:
                row(name, by, f"skipped: {reason}", "", "", "")
                continue
            stops, answers = faults.pop("stops", 0), faults.pop("answers", 0)
            row(name, by, stops, answers, dict(faults) or "none", show(time.perf_counter() - start))
            if faults or stops < wanted:
                harmed.append(f"{name} by {by}")
    if harmed:
        sys.exit(f"failed: {', '.join(harmed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=SOAKED)
    parser.add_argument("--stops", type=int, default=STOPS, help="of each kind")
    arguments = parser.parse_args()
    main(arguments.libraries, arguments.stops)
