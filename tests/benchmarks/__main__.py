"""python -m tests.benchmarks [section ...], after `pip install ".[bench]"`."""

import importlib
import os
import platform
import sys

SECTIONS = ("peers", "features", "latency", "scale", "integrations")

if __name__ == "__main__":
    chosen = sys.argv[1:] or SECTIONS
    if unknown := set(chosen) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    print(f"Python {sys.version.split('|')[0]} on {platform.platform()}, {os.cpu_count()} cores")
    for section in chosen:
        importlib.import_module(f"tests.benchmarks.{section}").main()
