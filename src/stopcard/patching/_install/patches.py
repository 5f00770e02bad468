"""Which patches are in force, and where: at once, or as soon as their module is imported."""

import os
import sys
from _thread import RLock, get_ident
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from ..._tokens import log
from .aliases import rebind
from .declarations import Library, Patch, module_of
from .site import Site


class ImportWatcher:
    """Calls `imported(name, module)` once a module has run, before its importer gets it."""

    def __init__(self, imported: Callable[[str, ModuleType], None]) -> None:
        self._imported = imported
        self._names: frozenset[str] = frozenset()
        self._searching: set[tuple[str, int]] = set()

    def watch(self, names: frozenset[str]) -> None:
        """Watch these modules, and no others."""
        self._names = names
        # A new list, since another thread may be going through the old one.
        if names and self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]
        elif not names and self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (name, get_ident())
        if name not in self._names or search in self._searching:
            return None
        self._searching.add(search)  # another watcher, such as wrapt's, asks every finder in turn
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


class _Loader:
    def __init__(self, spec: ModuleSpec, imported: Callable[[str, ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._imported(self._spec.name, module)


class Installed:
    """Patches that are in force until `undo`, or until the end of a `with` block."""

    def __init__(
        self, patches: tuple[Patch, ...], aliased: list[str], changed: Callable[[int], object]
    ) -> None:
        self._patches, self._aliased, self._changed = patches, aliased, changed

    def undo(self) -> None:
        """Take the patches off, unless another call still holds them. Safe to repeat."""
        global _holders, _alias_holders
        with _lock:
            patches, self._patches = self._patches, ()
            if patches:
                _holders -= Counter(patches)
                _alias_holders -= Counter(self._aliased)
                _refused.intersection_update(patch.library for patch in _holders)
                self._changed(-1)
                _update(patches)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<patches {'in force' if self._patches else 'undone'}>"


def install(
    patches: Iterable[Patch],
    *,
    aliases: bool = True,
    changed: Callable[[int], object] = lambda change: None,
) -> Installed:
    """Put `patches` in force: now, or when their module is imported. Calls nest.

    `changed` is called with 1 for this and -1 for its `undo`, while no other thread can do either.
    """
    patches = tuple(patches)
    aliased = [patch.target for patch in patches if aliases and patch.aliases]
    installed = Installed(patches, aliased, changed)
    with _lock:
        _holders.update(patches)
        _alias_holders.update(aliased)
        changed(1)
        _watcher.watch(_modules_of(_holders))
    try:
        for name in _modules_of(patches):
            if sys.modules.get(name) is not None:
                # Outside the lock, since it waits for a thread that is still importing the module.
                _modules[name] = import_module(name)
        with _lock:
            _update([*patches, *_refuse_misfits(patches)])
    except BaseException:
        installed.undo()
        raise
    return installed


def _modules_of(patches: Iterable[Patch]) -> frozenset[str]:
    """The modules that hold the targets of `patches`, and the names that their libraries need."""
    targets = {patch.target: patch.library for patch in patches}
    needs = (name for library in set(targets.values()) if library for name in library.needs)
    return frozenset(map(module_of, [*targets, *needs]))


def _imported(name: str, module: ModuleType) -> None:
    with _lock:
        _modules[name] = module
        concerned = [patch for patch in _holders if name in _modules_of([patch])]
        _update([*concerned, *_refuse_misfits(concerned)])


def _refuse_misfits(patches: Iterable[Patch]) -> list[Patch]:
    """Check the libraries of `patches` that are in use. Return the patches of those refused."""
    withdrawn = []
    for library in {patch.library for patch in patches} - _refused:
        own = [patch for patch in _holders if patch.library is library]
        if library is not None and any(map(_is_imported, _modules_of(own))):
            targets = [patch.target for patch in own if not patch.optional]
            if not library.fits(targets, is_imported=_is_imported):
                _refused.add(library)
                withdrawn += own
    return withdrawn


def _is_imported(name: str) -> bool:
    return name in _modules and sys.modules.get(name) is _modules[name]


def _update(changed: Iterable[Patch]) -> None:
    """Bring the targets of these patches in line with `_holders`."""
    _watcher.watch(_modules_of(_holders))
    in_force: dict[str, list[Patch]] = {}
    for patch in sorted(_holders, key=lambda patch: not patch.beneath):
        if patch.library not in _refused:
            in_force.setdefault(patch.target, []).append(patch)
    renamed: dict[int, object] = {}
    for target, patch in {patch.target: patch for patch in changed}.items():
        patches, site = in_force.get(target, []), _occupied.get(target)
        if patches and _is_imported(patch.module):
            site = _site_for(patch)
        if site is None:
            continue
        site.compose(each.wrap for each in patches)
        if not patches:
            del _occupied[target]
            site.vacate()
        elif _occupied.get(target) is not site:
            _occupied[target] = site
            site.occupy()
        # The other names keep the stand-in for as long as the target does.
        if not patches or target in _alias_holders:
            renamed |= site.renaming(to_stand_in=bool(patches))
    rebind(renamed)


def _site_for(patch: Patch) -> Site | None:
    target = patch.target
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    try:
        owner = reduce(getattr, classes, _modules[module])
        site = _sites.get(target)
        if site is None or site.owner is not owner or not _fits(site, target):
            site = _sites[target] = Site(owner, name)
    except AttributeError:  # another version of Python, whose import must not fail for it
        if not patch.optional:
            log.warning("cannot patch %s, which does not exist", target)
        return None
    return site


def _fits(site: Site, target: str) -> bool:
    # An earlier stand-in is used again, so that those who have kept it get the new patches.
    return target in _occupied or site.holds(site.original) or site.holds(site.stand_in)


def _unlock() -> None:
    global _lock
    _lock = RLock()


_lock = RLock()
_holders: Counter[Patch] = Counter()  # in the order of installation
_alias_holders: Counter[str] = Counter()  # by target
_refused: set[Library | None] = set()
_modules: dict[str, ModuleType] = {}  # those that have finished importing
_sites: dict[str, Site] = {}  # the latest for each target
_occupied: dict[str, Site] = {}
_watcher = ImportWatcher(_imported)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
