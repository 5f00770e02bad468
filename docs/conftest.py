"""Runs each Python block in the docs. A `text` block after one must be what it printed."""

import contextlib
import io

from sybil import Sybil
from sybil.evaluators.python import PythonEvaluator
from sybil.parsers.markdown import CodeBlockParser

_run = PythonEvaluator()


def run_python(example):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _run(example)
    example.namespace["__printed__"] = printed.getvalue()


def compare_output(example):
    assert example.namespace.pop("__printed__").strip("\n") == example.parsed.strip("\n")


pytest_collect_file = Sybil(
    parsers=[CodeBlockParser("python", run_python), CodeBlockParser("text", compare_output)],
    patterns=["*.md"],
).pytest()
