"""Replaces what a `Patch` cannot: built-in functions wherever they are held, and classes.

A built-in function is not swapped for another object, since a cache, a closure or an extension may
hold it. While virtual time is in use, the function itself is given a class that calls its stand-in.
So a mock or a patch that wraps the function still does, and afterwards it is as it always was.
"""

import gc
import os
import sys
from _thread import RLock
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import unwrap
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ...patching._install import Function

with suppress(ImportError):  # pytest loads this module, also on a Python that cannot use it
    import ctypes

# Every object begins with the same header, whose last word is its class. In a built-in function,
# the next word points to its C definition.
_CLASS, _DEFINITION = -1, 0


class StandIns:
    """A `with` block in which the stand-ins are in force. Several threads may be in it at once.

    `functions` has a `stand_in(real, *args)` for each owner and name of a built-in function or
    class method. `classes` has the real class and its stand-in, for each name in modules.
    """

    def __init__(
        self,
        functions: dict[tuple[object, str], Function],
        classes: dict[str, tuple[object, object]],
    ) -> None:
        self._functions = functions
        self._classes = classes
        self._found: list[tuple[Function, type]] = []  # each built-in, with its other class
        self._modules: dict[str, ModuleType] = {}  # as of the latest search for `_namespaces`
        self._namespaces: list[dict[str, object]] = []
        self._users = 0
        self._lock = RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def __enter__(self) -> None:
        with self._lock:
            import_module("ctypes")  # for its error, if it is missing
            self._found = self._found or self._find_functions()
            self._users += 1
            self._switch(on=True)

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._users -= 1
            self._switch(on=self._users > 0)

    def _switch(self, *, on: bool) -> None:
        for function, other in self._found:
            # One write of one word, so other threads may call the function meanwhile.
            _word(function, _CLASS).value = id(other if on else BuiltinFunctionType)
        for namespace in self._find_namespaces():
            for name, (real, stand_in) in self._classes.items():
                if namespace.get(name) is (real if on else stand_in):
                    namespace[name] = stand_in if on else real

    def _find_functions(self) -> list[tuple[Function, type]]:
        """Search the heap, once: a mock may hide a function, and stored methods are copies."""
        for (owner, name), stand_in in self._functions.items():
            if isinstance(owner, type):
                method = _ClassMethod(owner, name, stand_in, lambda: self._users > 0)
                gc.get_referents(vars(owner))[0][name] = method  # which `setattr` refuses
                ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        named = [unwrap(getattr(owner, name)) for owner, name in self._functions]
        held = gc.get_referrers(*{owner for owner, _ in self._functions})
        built_in = {id(each): each for each in named + held if type(each) is BuiltinFunctionType}
        return [
            (each, _class_for(each, self._functions[key]))
            for each in built_in.values()
            if isinstance(each.__self__, type | ModuleType)
            and (key := (each.__self__, each.__name__)) in self._functions
        ]

    def _find_namespaces(self) -> Iterable[dict[str, object]]:
        """Those that have one of the classes' names. Only an import leads to a new search."""
        if self._modules != sys.modules:
            self._modules = sys.modules.copy()
            self._namespaces = [
                vars(module)
                for name, module in self._modules.items()
                if type(module) is ModuleType
                and (name == "__main__" or not vars(module).keys().isdisjoint(self._classes))
                and not name.startswith((__package__, "_queue"))
            ]
        return self._namespaces


def _class_for(function: Any, stand_in: Function) -> type:
    """A class whose instance calls `stand_in`, and in all else is like `function`."""
    anything = ctypes.py_object
    prototype = ctypes.PYFUNCTYPE(anything, ctypes.c_void_p, anything, anything)
    copy = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    real = copy(_word(function, _DEFINITION), function.__self__, function.__module__)
    members = {
        "__slots__": (),  # the object has no room for a dictionary
        "__call__": staticmethod(partial(stand_in, real)),
        "__getattribute__": staticmethod(partial(getattr, real)),
        **{name: getattr(real, name) for name in ("__hash__", "__reduce__", "__repr__")},
        "__eq__": lambda _, other: real == other,
    }
    other = type(type(real).__name__, (), members)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(other))  # an instance's reference to its class
    return other


def _word(holder: object, index: int) -> "ctypes.c_void_p":
    """A word of an object's memory, counted from the end of its header."""
    offset = object.__basicsize__ + index * ctypes.sizeof(ctypes.c_void_p)
    return ctypes.c_void_p.from_address(id(holder) + offset)


class _ClassMethod:
    """Gives the same built-in method each time, so that whoever stores it later holds a known one.

    It stays in place after its first use, and adds only this lookup to a call.
    """

    def __init__(
        self, owner: type, name: str, stand_in: Function, is_in_force: Callable[[], bool]
    ) -> None:
        self._owner = owner
        self._original = vars(owner)[name]
        self._bound = self._original.__get__(None, owner)
        self._stand_in = stand_in
        self._is_in_force = is_in_force

    def __get__(self, instance: object, owner: type) -> object:
        if owner is self._owner:
            return self._bound
        real = self._original.__get__(instance, owner)  # for a subclass
        return partial(self._stand_in, real) if self._is_in_force() else real
