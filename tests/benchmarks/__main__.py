"""python -m tests.benchmarks [section ...], after `pip install ".[bench]"`."""

import importlib
import os
import platform
import sys

USUAL = (
    "peers",
    "features",
    "side_by_side",
    "virtual",
    "latency",
    "scale",
    "long_jobs",
    "integrations",
)
WITH_SERVERS = ("patching", "lateness", "databases", "soaks", "load", "kills")
SECTIONS = USUAL + WITH_SERVERS

if __name__ == "__main__":
    chosen = sys.argv[1:] or USUAL
    if unknown := set(chosen) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    print(f"Python {sys.version.split('|')[0]} on {platform.platform()}, {os.cpu_count()} cores")
    for section in chosen:
        importlib.import_module(f"tests.benchmarks.{section}").main()
