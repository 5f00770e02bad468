"""CPython's own tests, with the patch on and inside a long budget, beside a run without either.

    python -m tests.patching.cpython [test_socket ...]

It needs an interpreter that ships the `test` package, and prints each test whose outcome differs.
No network resource is enabled, and the tests that look up outside names regardless are left out.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
import time
import unittest
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

MODULES = [
    "test_poll",
    "test_queue",
    "test_select",
    "test_selectors",
    "test_socket",
    "test_ssl",
    "test_subprocess",
    "test_threading",
]
EXPLAINED = {
    "test_disallow_instantiation": "it asks for the class of a poll object, which is wrapped",
    "test_select_mutated": "it changes a list from within `select`, which works on a copy",
}
BEYOND_LOOPBACK = re.compile(
    "Bluetooth|CANTest|HyperV|ISOTP|J1939|KernelCrypto|QIPCRTR|RDSTest|TIPC|VSOCK|Networked"
    "|flowinfo|getfqdn|getnameinfo|host_?name_?res|host_resolution|idna$|InterpreterCrash"
    "|sethostname|testSockName|addrinfo",
    re.IGNORECASE,
)
MAY_HANG = "test_4_daemon_threads"  # in a child that has no patch, on 3.11.2


def each_test(suite):
    for test in suite:
        yield from each_test(test) if isinstance(test, unittest.TestSuite) else [test]


def run(module, mode, output):
    """Write how many tests ran, and the tracebacks of those that failed."""
    from test import support

    from stopcard import DeadlineBudget
    from stopcard.patching import patch_blocking

    support.use_resources, support.verbose = [], 0
    with ExitStack() as stack:
        if mode == "patched":
            stack.enter_context(patch_blocking())
            stack.enter_context(DeadlineBudget(3600))
            time.sleep(0.1)  # starts the timer thread, which a test would take for its own leak
        found = unittest.defaultTestLoader.loadTestsFromModule(import_module(f"test.{module}"))
        tests = [test for test in each_test(found) if not BEYOND_LOOPBACK.search(test.id())]
        tests = [test for test in tests if not test.id().endswith(MAY_HANG)]
        result = unittest.TextTestRunner(io.StringIO()).run(unittest.TestSuite(tests))
    failed = {test.id(): traceback for test, traceback in result.failures + result.errors}
    Path(output).write_text(json.dumps([result.testsRun - len(result.skipped), failed]))


def outcome(module, mode):
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "outcome.json")
        command = [sys.executable, "-P", __file__, "--run", module, mode, output]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return json.loads(output.read_text())


def main(modules):
    unexplained = 0
    for module in modules:
        ran, failed = outcome(module, "patched")
        anyway = outcome(module, "plain")[1] if failed else {}
        differing = sorted(failed.keys() - anyway.keys())
        print(f"{module}: {ran} ran, {len(differing)} differ, {len(anyway)} fail without the patch")
        for name in differing:
            reason = EXPLAINED.get(name.rpartition(".")[2])
            unexplained += reason is None
            print(f"  {name}: {reason or failed[name]}", flush=True)
    return unexplained


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(*sys.argv[2:])
    else:
        sys.exit(bool(main(sys.argv[1:] or MODULES)))
