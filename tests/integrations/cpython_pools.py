"""CPython's own tests of process pools, on stopcard's pool.

    python -m tests.integrations.cpython_pools

It needs an interpreter that ships the `test` package, and prints each test that fails. Those that
read a private name of the pool are left out.
"""

import inspect
import re
import sys
import unittest
from concurrent import futures
from importlib import import_module
from pathlib import Path

import stopcard
from stopcard.integrations.executors import ProcessPoolExecutor

PRIVATE = re.compile(r"(executor|\be|futures\.process)\._(?!max_workers|mp_context)")


def each_test(suite):
    for test in suite:
        yield from each_test(test) if isinstance(test, unittest.TestSuite) else [test]


def use_stopcards_pool():
    """In the tests, and in the programs that they run."""
    from test.support import script_helper

    def run_program(*args, **variables):
        theirs = "from concurrent.futures import ProcessPoolExecutor"
        ours = "from stopcard.integrations.executors import ProcessPoolExecutor"
        path = str(Path(stopcard.__file__).parents[1])
        return original(*(arg.replace(theirs, ours) for arg in args), PYTHONPATH=path, **variables)

    original, script_helper.assert_python_ok = script_helper.assert_python_ok, run_program
    futures.ProcessPoolExecutor = ProcessPoolExecutor


def main():
    from test import support

    use_stopcards_pool()
    support.use_resources, support.verbose = ["walltime"], 0
    found = unittest.TestLoader().loadTestsFromModule(import_module("test.test_concurrent_futures"))
    ours = [t for t in each_test(found) if getattr(t, "executor_type", None) is ProcessPoolExecutor]
    public = [
        t for t in ours if not PRIVATE.search(inspect.getsource(getattr(t, t._testMethodName)))
    ]
    print(f"{len(ours) - len(public)} of {len(ours)} tests read a private name", flush=True)
    return not unittest.TextTestRunner().run(unittest.TestSuite(public)).wasSuccessful()


if __name__ == "__main__":
    sys.exit(main())
