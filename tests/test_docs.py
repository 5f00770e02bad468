"""Runs each Python block of the manual. A `text` block after one must be what it printed."""

import contextlib
import io
import re
from pathlib import Path

import pytest
from sybil import Sybil
from sybil.evaluators.python import PythonEvaluator
from sybil.parsers.markdown import CodeBlockParser

import stopcard
import stopcard.testing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_python(example):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        PythonEvaluator()(example)
    example.namespace["__printed__"] = printed.getvalue()


def compare_output(example):
    assert example.namespace.pop("__printed__").strip("\n") == example.parsed.strip("\n")


@each_page
def test_the_code_runs_and_prints_what_is_shown(page):
    parsers = [CodeBlockParser("python", run_python), CodeBlockParser("text", compare_output)]
    document = Sybil(parsers).parse(page)
    with contextlib.ExitStack() as cleanup:
        document.namespace["until_the_page_ends"] = cleanup.enter_context
        for example in document.examples():
            example.evaluate()


@each_page
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"`(tests/[\w/.]+)`", text):
        assert (ROOT / path).exists(), path


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    for module in (stopcard, stopcard.testing):
        for name in module.__all__:
            assert re.search(rf"`(await )?{name}\b", reference), name
            if isinstance(value := getattr(module, name), type) and name != "StopKind":
                for member in vars(value):
                    assert member.startswith("_") or re.search(rf"\b{member}\b", reference), member
