"""What a patch replaces, and what a library must have for its patches to fit."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from importlib import metadata
from importlib.machinery import PathFinder
from inspect import unwrap
from types import CodeType

from ..._tokens import log
from .site import Wrap


@dataclass(frozen=True, eq=False)
class Patch:
    """Replaces `target`, a `"module:function"` or `"module:Class.method"`, with `wrap(original)`.

    `wrap` is called afresh whenever the patches of the target change: it only builds a function.
    For a class method or a static one, it is given the plain function.
    """

    target: str
    wrap: Wrap
    _: KW_ONLY
    beneath: bool = False
    """Go under the target's other patches, whichever came first."""
    aliases: bool = True
    """For a module's function, replace its other names too."""
    optional: bool = False
    """Only some versions have the target, and the others do without."""
    library: Library | None = None

    @property
    def module(self) -> str:
        return module_of(self.target)


@dataclass(frozen=True, eq=False)
class Library:
    """A library from `oldest` on, by its name on PyPI. Its patches are applied whole or not at all.

    `otherwise` completes the warning for one that does not fit. `needs` are the private names that
    are used, in the form of a target. The last part may be an attribute that the class's methods
    set, or a local of the function.
    """

    name: str
    _: KW_ONLY
    oldest: str
    otherwise: str
    needs: Sequence[str] = ()

    def patches(self, *patches: Patch) -> list[Patch]:
        return [replace(patch, library=self) for patch in patches]

    def fits(self, targets: Iterable[str] = (), *, is_imported: Callable[[str], bool]) -> bool:
        """Check the version, and the names in the modules imported so far. If not, it warns."""
        names = [*targets, *self.needs]
        version = self._version(module_of(names[0]).partition(".")[0] if names else self.name)
        if version is not None and _numbers(version) < _numbers(self.oldest):
            problem = f"is older than {self.oldest}"
        elif lacking := [name for name in names if _lacks(name, is_imported)]:
            problem = f"has no {lacking[0]}"
        else:
            return True
        log.warning("%s %s %s, so %s", self.name, version or "here", problem, self.otherwise)
        return False

    def _version(self, package: str) -> str | None:
        if isinstance(own := vars(sys.modules.get(package) or sys).get("__version__"), str):
            return own
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(self.name)
        return None


def module_of(name: str) -> str:
    return name.partition(":")[0]


def _numbers(version: str) -> list[int]:
    return [int(each) for each in [*re.findall(r"\d+", version), 0, 0][:3]]


def _lacks(name: str, is_imported: Callable[[str], bool]) -> bool:
    module, _, path = name.partition(":")
    if not is_imported(module):
        return module not in sys.modules and not _may_exist(module)
    *owners, last = path.split(".")
    owner: object = sys.modules.get(module)
    for each in owners:
        owner = getattr(owner, each, None)
    return not hasattr(owner, last) and last not in _names_in(owner)


def _may_exist(module: str) -> bool:
    """Whether a module can be imported later, as far as its package tells. It imports nothing."""
    package, *parts = module.split(".")
    path = getattr(sys.modules.get(package), "__path__", None)
    for part in parts:
        if path is None or getattr(sys, "frozen", False):  # a bundle holds only what it uses
            break
        if (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = spec.submodule_search_locations
    return True


def _names_in(owner: object) -> set[str]:
    """The attributes that a class's methods use, or the locals of a function."""
    if isinstance(owner, type):
        members = (member for base in owner.__mro__ for member in vars(base).values())
        return {name for code in map(_code_of, members) if code for name in code.co_names}
    code = _code_of(owner)
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if code else set()


def _code_of(function: object) -> CodeType | None:
    return getattr(unwrap(function), "__code__", None) if callable(function) else None
