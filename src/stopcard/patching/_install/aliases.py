"""Finds the other names of a function: `from time import sleep`, or `def f(sleep=time.sleep)`."""

import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

# Plain attribute access would load a lazy module, or run a metaclass's code.
_namespace_of = vars(ModuleType)["__dict__"].__get__
_members_of = vars(type)["__dict__"].__get__
_flags_of = vars(type)["__flags__"].__get__
_HEAP_TYPE = 1 << 9  # other classes are written in C


def rebind(replacements: Mapping[int, object]) -> None:
    """Replace objects, given by `id`, in modules' globals, their classes and default arguments.

    stopcard's own modules keep what they have imported.
    """
    if not replacements:
        return
    seen: set[int] = set()
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "stopcard":
            namespace = _namespace_of(module)
            namespace.update(_search(namespace.copy(), replacements, seen))


def _search(
    namespace: Mapping[str, Any], replacements: Mapping[int, object], seen: set[int]
) -> dict[str, object]:
    """The changes that `namespace` needs. Those of its classes and functions are made here."""
    changes = {}
    for name, value in namespace.items():
        kind = type(value)  # `isinstance` would wake a lazy proxy
        if id(value) in replacements:
            changes[name] = replacements[id(value)]
        elif kind is FunctionType:
            if value.__defaults__ or value.__kwdefaults__:
                _rebind_defaults(value, replacements)
        elif issubclass(kind, type) and id(value) not in seen and _flags_of(value) & _HEAP_TYPE:
            seen.add(id(value))
            members = _members_of(value).copy()
            for member, new in _search(members, replacements, seen).items():
                type.__setattr__(value, member, new)
        elif kind is staticmethod or kind is classmethod:
            for new in _search({name: value.__func__}, replacements, seen).values():
                changes[name] = kind(new)
    return changes


def _rebind_defaults(function: FunctionType, replacements: Mapping[int, object]) -> None:
    defaults = function.__defaults__ or ()
    for value in defaults:
        if id(value) in replacements:
            function.__defaults__ = tuple(replacements.get(id(each), each) for each in defaults)
    keywords = function.__kwdefaults__ or {}
    for name, value in keywords.items():
        if id(value) in replacements:
            keywords[name] = replacements[id(value)]
