"""A process of `multiprocessing` follows no block, whether it is spawned or forked.

A pool forks its workers when it first needs them. They would stay inside that caller's block, and
once its deadline had passed, every later job would be stopped.
"""

from typing import Any

from ..._blocks.block import OUTSIDE, make_current
from .._install import Function, Patch


def _bootstrap(original: Function) -> Function:
    def _bootstrap(*args: Any, **kwargs: Any) -> Any:
        make_current(OUTSIDE)  # for good: the process exits when this returns
        return original(*args, **kwargs)

    return _bootstrap


PATCHES = [Patch("multiprocessing.process:BaseProcess._bootstrap", _bootstrap)]
