"""Each load of tests/loads.py at a tenth of its size and in full, in a process of its own."""

import subprocess
import sys

from tests.benchmarks.timing import row, show, table
from tests.loads import LOADS

MEASURE = """
import time
import {module} as subject

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

subject.{warm_up}
before, start = peak(), time.perf_counter()
subject.{call}
print(time.perf_counter() - start, (peak() - before) / 1024)
"""


def measure(module, call, size):
    """The seconds and megabytes that `call`, a template for the size, takes in a new process."""
    code = MEASURE.format(module=module, warm_up=call.format(100), call=call.format(size))
    return map(float, subprocess.check_output([sys.executable, "-c", code]).split())


def main():
    table("Scale", "load", "size", "time at 1/10", "time", "memory at 1/10", "memory")
    for load, size in LOADS.items():
        call = load.__name__ + "({})"
        small, little = measure("tests.loads", call, size // 10)
        large, much = measure("tests.loads", call, size)
        name = load.__name__.replace("_", " ")
        row(name, f"{size:,}", show(small), show(large), f"{little:.1f} MB", f"{much:.1f} MB")
