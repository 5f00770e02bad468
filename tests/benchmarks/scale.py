"""Each load of tests/loads.py at a tenth of its size and in full, in a process of its own."""

import subprocess
import sys

from tests.benchmarks.timing import row, show, table
from tests.loads import LOADS

MEASURE = """
import time
from tests import loads

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

loads.{name}(100)
before, start = peak(), time.perf_counter()
loads.{name}({size})
print(time.perf_counter() - start, (peak() - before) / 1024)
"""


def measure(load, size):
    code = MEASURE.format(name=load.__name__, size=size)
    return map(float, subprocess.check_output([sys.executable, "-c", code]).split())


def main():
    table("Scale", "load", "size", "time at 1/10", "time", "memory at 1/10", "memory")
    for load, size in LOADS.items():
        (small, little), (large, much) = measure(load, size // 10), measure(load, size)
        name = load.__name__.replace("_", " ")
        row(name, f"{size:,}", show(small), show(large), f"{little:.1f} MB", f"{much:.1f} MB")
