"""The standard `ThreadPoolExecutor`, when it is used in a `with` statement."""

from typing import Any
from weakref import WeakKeyDictionary

from ..._blocks.block import Block, current_block, make_current
from ..._blocks.current import check
from ..._blocks.shield import shield
from .._install import Function, Patch
from .._stoppable import stoppable_throughout

_blocks: WeakKeyDictionary[Any, Block] = WeakKeyDictionary()


def _enter(original: Function) -> Function:
    def __enter__(pool: Any) -> Any:  # noqa: N807
        if stoppable_throughout() is not None and not _has_its_own_rules(pool):
            _blocks[pool] = current_block()
        return original(pool)

    return __enter__


def _has_its_own_rules(pool: object) -> bool:
    """stopcard's pools follow each job's submitter, and a token cannot reach an interpreter."""
    return any(
        kind.__module__.startswith(("stopcard.", "concurrent.futures.interpreter"))
        for kind in type(pool).__mro__
    )


def _submit(original: Function) -> Function:
    def submit(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (block := _blocks.get(pool)) is None:
            return original(pool, job, *args, **kwargs)
        return original(pool, _run_inside, block, job, *args, **kwargs)

    return submit


def _run_inside(block: Block, job: Function, /, *args: Any, **kwargs: Any) -> Any:
    undo = make_current(block)
    try:
        check()
        return job(*args, **kwargs)
    finally:
        undo()


def _exit(original: Function) -> Function:
    def __exit__(pool: Any, *exc_info: Any) -> Any:  # noqa: N807
        if pool not in _blocks:
            return original(pool, *exc_info)
        try:
            with shield(None):  # the jobs are stopped, so that none outlives the statement
                return original(pool, *exc_info)
        finally:
            _blocks.pop(pool, None)

    return __exit__


_POOL = "concurrent.futures.thread:ThreadPoolExecutor"

PATCHES = [
    Patch(f"{_POOL}.__enter__", _enter),
    Patch(f"{_POOL}.submit", _submit),
    Patch(f"{_POOL}.__exit__", _exit),
]
