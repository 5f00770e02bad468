"""Checks on the arguments that several workflows take."""

from types import CoroutineType


def require_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    return name


def require_bool(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def require_callable(function: object, name: str) -> None:
    if not callable(function):
        hint = ""
        if type(function) is CoroutineType:
            function.close()
            hint = ": pass the async function itself, without calling it"
        raise TypeError(f"{name} must be callable, not {function!r}{hint}")
