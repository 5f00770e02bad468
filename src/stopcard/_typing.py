"""The few names from `typing` that must exist at run time, without the cost of importing it."""

__all__ = ["TYPE_CHECKING", "Generic", "TypeVar", "overload"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import Generic, TypeVar, overload
else:

    class Generic:
        __slots__ = ()
        __class_getitem__ = classmethod(type(list[int]))

    def TypeVar(name, **variance):  # noqa: N802
        return name

    def overload(signature):
        return signature
