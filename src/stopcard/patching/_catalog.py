"""Finds the patches: the `PATCHES` of each file in `_stdlib` and `_libraries`."""

import sys
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from . import _libraries, _stdlib
from ._install import Patch, install


def every_patch() -> list[Patch]:
    folders = {"_stdlib": _stdlib, "_libraries": _libraries}
    files = (
        f"{name}.{file.name}"
        for name, folder in folders.items()
        for file in iter_modules(folder.__path__)
        if not file.name.startswith("_")
    )
    return _patches_in(*files)


@cache
def install_for_own_calls(*files: str) -> None:
    """Put the patches of `files`, such as `"_stdlib.sockets"`, in place for good.

    Unless `patch_blocking` has been called too, they act only inside `OwnCalls`.
    """
    install(_patches_in(*files), aliases=False)


def _patches_in(*files: str) -> list[Patch]:
    modules = (import_module(f".{file}", __package__) for file in files)
    patches = (patch for module in modules for patch in getattr(module, "PATCHES", ()))
    return [patch for patch in patches if not _is_replaced_by_gevent(patch)]


def _is_replaced_by_gevent(patch: Patch) -> bool:
    """gevent's versions have patches of their own."""
    monkey = sys.modules.get("gevent.monkey")
    name = patch.target.partition(":")[2].partition(".")[0]
    # Its `Thread` is a subclass that leaves the waiting to the standard one.
    return bool(monkey and name != "Thread" and monkey.is_object_patched(patch.module, name))
