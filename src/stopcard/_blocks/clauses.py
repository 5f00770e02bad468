"""Which `finally` and `except` clauses an instruction is in, read from the bytecode.

The body of a handler begins with `PUSH_EXC_INFO`, and the exception table leads from anywhere in
that body to the same few instructions, which put the earlier exception back. A `finally` has a
second copy for the normal path, whose instructions have the same positions in the source.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_PUSH, _POP, _WITH = (dis.opmap[name] for name in ("PUSH_EXC_INFO", "POP_TOP", "WITH_EXCEPT_START"))
_MATCHES = (dis.opmap["CHECK_EXC_MATCH"], dis.opmap["CHECK_EG_MATCH"])


class _ExceptionTable:
    """The handlers of one function. A handler is named by the index of its way out."""

    def __init__(self, code: CodeType) -> None:
        self.operations = operations = code.co_code[::2]
        self.positions = positions = list(code.co_positions())
        self._targets: dict[int, int] = {}  # where an error at each instruction goes
        for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            covered = range(entry.start // 2, entry.end // 2)
            self._targets.update(dict.fromkeys(covered, entry.target // 2))
        self.excepts: dict[int, list[int]] = {}  # with the index of each clause's test
        finallys = set()
        for start in (index for index in self._targets if operations[index] == _PUSH):
            handler = self._targets[start]
            own = (index for index, target in self._targets.items() if target == handler)
            tests = [index for index in own if operations[index] in _MATCHES]
            if tests or operations[start + 1] == _POP:  # the latter is a bare `except`
                self.excepts[handler] = tests
            elif operations[start + 1] != _WITH:
                finallys.add(handler)
        self.finallys: dict[object, set[int]] = {}  # by operation and position, so for both copies
        for index in self._targets if finallys else ():
            if (found := finallys.intersection(self.around(index))) and positions[index][0]:
                self.finallys.setdefault((operations[index], positions[index]), set()).update(found)

    def around(self, index: int) -> list[int]:
        """The handlers whose body holds an instruction, among other targets of the table."""
        found: list[int] = []
        while (index := self._targets.get(index, -1)) >= 0 and index not in found:
            if self.operations[index] == _PUSH:  # so it is in this handler's `try`, not its body
                index = self._targets[index]
            else:
                found.append(index)
        return found


_table_of = lru_cache(maxsize=512)(_ExceptionTable)


def is_in_finally(code: CodeType, offset: int, *, but_not_at: int | None = None) -> bool:
    """Whether the instruction at `offset` is in a `finally` that does not hold `but_not_at` too."""
    if not code.co_exceptiontable:
        return False
    handlers = _table_of(code)

    def clauses(offset: int) -> set[int]:
        key = handlers.operations[offset // 2], handlers.positions[offset // 2]
        return handlers.finallys.get(key, set())

    return bool(clauses(offset) - (set() if but_not_at is None else clauses(but_not_at)))


def caught_kinds(frame: FrameType, *, but_not_at: int | None = None) -> list[object]:
    """What the `except` clauses around a frame's instruction name, unless around `but_not_at`."""
    if not frame.f_code.co_exceptiontable:
        return []
    handlers, line = _table_of(frame.f_code), frame.f_lineno
    older = () if but_not_at is None else handlers.around(but_not_at // 2)
    kinds: list[object] = []
    for handler in handlers.around(frame.f_lasti // 2):
        if handler in handlers.excepts and handler not in older:
            for test in handlers.excepts[handler]:
                first, last, *_ = handlers.positions[test]  # of the whole clause
                if first and last and first <= line <= last:
                    kinds += _named_before(frame, 2 * test, first)
                    break
            else:
                kinds.append(BaseException)
    return kinds


def _named_before(frame: FrameType, test: int, first_line: int) -> list[object]:
    """The values of the names and attributes that a clause loads for its test."""
    names = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
    values: list[object] = []
    for each in dis.get_instructions(frame.f_code):
        if each.offset >= test:
            break
        if each.opcode == _PUSH or ((each.positions and each.positions.lineno) or 0) < first_line:
            values.clear()
        elif each.opname == "LOAD_ATTR" and values:
            values[-1] = getattr(values[-1], each.argval, None)
        elif each.opname.startswith("LOAD_") and isinstance(each.argval, str):
            values.append(names.get(each.argval))
    return [kind for value in values for kind in (value if type(value) is tuple else [value])]
