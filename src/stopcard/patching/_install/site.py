"""One patched attribute of a module or a class.

It holds a single stand-in however many patches it has, and the stand-in forwards to whatever they
add up to. So patches can be undone in any order, and a stand-in that somebody has kept, or has
wrapped in turn, is harmless afterwards: it calls the original.
"""

from collections.abc import Callable, Iterable
from functools import update_wrapper
from inspect import getattr_static, iscoroutinefunction, isgeneratorfunction
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
Wrap = Callable[[Any], Function]


class Site:
    def __init__(self, owner: object, name: str) -> None:
        self.owner = owner
        self.name = name
        self.original = getattr_static(owner, name)
        self._inherited = name not in vars(owner)
        self._renamed = False  # the function's other names have the stand-in
        self.stand_in: object
        if isinstance(self.original, classmethod | staticmethod):
            self._callable = self.call = self.original.__func__
            self.stand_in = type(self.original)(update_wrapper(_function(self), self.call))
            return
        # As the class hands it out: only then does a wrapper of wrapt's find its instance.
        self._callable = self.call = getattr(owner, name)
        binds = hasattr(type(self.original), "__get__")
        self.stand_in = update_wrapper(
            _function(self) if binds else _Builtin(self),
            self.original,
            updated=("__dict__",) if binds else (),
        )

    def holds(self, value: object) -> bool:
        return getattr_static(self.owner, self.name, None) is value

    def compose(self, wraps: Iterable[Wrap]) -> None:
        """Have the stand-in call the original through `wraps`, innermost first."""
        call = self._callable
        for wrap in wraps:
            call, inner = wrap(call), call
            if call is not inner:
                call.__wrapped__ = inner  # type: ignore[attr-defined]
        self.call = call

    def occupy(self) -> None:
        setattr(self.owner, self.name, self.stand_in)

    def vacate(self) -> None:
        if not self.holds(self.stand_in):
            return  # somebody has patched on top, and will put the stand-in back
        if self._inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)

    def renaming(self, *, to_stand_in: bool) -> dict[int, object]:
        """What a module's function is to be under its other names, by the id of what it is."""
        if to_stand_in is self._renamed or not isinstance(self.owner, ModuleType):
            return {}
        self._renamed = to_stand_in
        old, new = (self.original, self.stand_in) if to_stand_in else (self.stand_in, self.original)
        return {id(old): new}


def _function(site: Site) -> Function:
    """A stand-in of its original's kind, which mocks and frameworks go by."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return site.call(*args, **kwargs) if kwargs else site.call(*args)  # which copies no dict

    async def async_stand_in(*args: Any, **kwargs: Any) -> Any:
        return await site.call(*args, **kwargs)

    def generator_stand_in(*args: Any, **kwargs: Any) -> Any:
        return (yield from site.call(*args, **kwargs))

    if iscoroutinefunction(site.call):
        return async_stand_in
    return generator_stand_in if isgeneratorfunction(site.call) else stand_in


class _Builtin:
    """Like a built-in function, it does not become a method when a class holds it."""

    __qualname__: str

    def __init__(self, site: Site) -> None:
        self._site = site

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._site.call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__  # pickled by name

    def __repr__(self) -> str:
        return f"<patched {self._site.original!r}>"
