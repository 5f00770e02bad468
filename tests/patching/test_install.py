"""The mechanism that installs and undoes patches."""

import importlib
import inspect
import math
import pickle
import sys
import textwrap
from unittest import mock

import pytest

from stopcard.patching._catalog import every_patch
from stopcard.patching._install import Library, Patch, install
from tests.tasks import drive


def adding(mark, target="library:greet", **options):
    return Patch(target, lambda original: lambda *args: original(*args) + mark, **options)


def negating(target):
    return Patch(target, lambda original: lambda value: -original(value))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes a module importable."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    write(
        "library",
        """
        def greet(name="you"):
            "Says hello."
            return name

        class Base:
            def greet(self):
                return "base"

        class Child(Base):
            pass
        """,
    )
    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def library(write):
    return importlib.import_module("library")


def test_a_patch_keeps_the_signature_and_docstring_and_undo_restores_the_original(library):
    original, finders = library.greet, list(sys.meta_path)
    with install([adding("!")]):
        assert library.greet() == "you!"
        assert inspect.signature(library.greet) == inspect.signature(original)
        assert library.greet.__doc__ == "Says hello."
    assert library.greet is original
    assert sys.meta_path == finders


def test_calls_nest_and_a_second_undo_does_nothing(library):
    patch = adding("!")
    first, second = install([patch]), install([patch])
    first.undo()
    first.undo()
    assert library.greet() == "you!"
    second.undo()
    assert library.greet() == "you"


@pytest.mark.parametrize("installing", ["ab", "ba"])
@pytest.mark.parametrize("undoing", ["ab", "ba"])
def test_patches_stack_alike_and_come_off_in_any_order(library, installing, undoing):
    original = library.greet
    patches = {"a": adding("a", beneath=True), "b": adding("b")}
    installed = {name: install([patches[name]]) for name in installing}
    assert library.greet("") == "ab"
    installed[undoing[0]].undo()
    assert library.greet("") == undoing[1]
    installed[undoing[1]].undo()
    assert library.greet is original


def test_an_inherited_method_is_patched_for_that_class_alone(library):
    child = library.Child()
    with install([adding("!", "library:Child.greet")]):
        assert (child.greet(), library.Base().greet()) == ("base!", "base")
    assert "greet" not in vars(library.Child)


@pytest.mark.parametrize("imported", ["before", "after"])
def test_other_names_follow_whenever_they_were_imported(write, imported):
    write(
        "user",
        """
        from math import cbrt as root

        def by_default(f=root): return f(8)
        def by_keyword(*, f=root): return f(8)

        class Holder:
            plain = root
            static = staticmethod(root)
            def method(self, f=root): return f(8)

        def results():
            it = Holder()
            return {root(8), by_default(), by_keyword(), it.plain(8), it.static(8), it.method()}
        """,
    )
    if imported == "before":
        importlib.import_module("user")
    with install([negating("math:cbrt")]):
        user = importlib.import_module("user")
        assert user.results() == {-2}
    assert user.results() == {2}
    assert user.root is math.cbrt


def test_a_patched_builtin_can_be_pickled():
    with install([negating("math:cbrt")]):
        assert pickle.loads(pickle.dumps(math.cbrt))(8) == -2


def test_a_module_is_patched_when_it_is_imported_and_not_before(write):
    with install([adding("!"), adding("!", "not_installed:anything")]):
        assert "library" not in sys.modules
        from library import greet

        assert greet() == "you!"
        assert type(sys.modules["library"].__loader__).__name__ == "SourceFileLoader"
    assert greet() == "you"


def test_a_stand_in_that_was_kept_follows_later_patches(library):
    with install([adding("1")]):
        kept = [library.greet]
    with install([adding("2")]):
        assert kept[0]() == "you2"


def test_a_strangers_patch_on_top_survives_undo_and_another_install(library):
    installed = install([adding("1")])
    beneath = library.greet
    with mock.patch("library.greet", lambda: beneath() + "m"):
        installed.undo()
        assert library.greet() == "youm"
        with install([adding("2")]):
            assert library.greet() == "youm2"
    assert library.greet() == "you"


def test_a_missing_target_is_logged_and_the_rest_is_patched(library, caplog):
    with install([adding("!", "library:Gone.greet"), adding("!")]):
        assert library.greet() == "you!"
    assert "cannot patch library:Gone.greet" in caplog.text


KINDS = """
    class Client:
        async def fetch(self): return "async"
        def rows(self): return (yield "generator")
        @classmethod
        def make(cls): return cls.__name__
        @staticmethod
        def parse(): return "static"
"""


def test_a_stand_in_is_of_its_originals_kind(write):
    write("kinds", KINDS)
    client = importlib.import_module("kinds").Client
    names, before = ["fetch", "rows", "make", "parse"], dict(vars(client))
    patches = [Patch(f"kinds:Client.{name}", lambda f: lambda *args: f(*args)) for name in names]
    with install(patches):
        assert all(vars(client)[name] is not before[name] for name in names)
        assert inspect.iscoroutinefunction(client.fetch) and drive(client().fetch()) == "async"
        assert inspect.isgeneratorfunction(client.rows) and next(client().rows()) == "generator"
        assert (type("Child", (client,), {})().make(), client().parse()) == ("Child", "static")
    assert dict(vars(client)) == before


DRIVER = """
    __version__ = "2.10.1"

    def greet(): return "you"

    class Pool:
        def __init__(self): self._idle = []
        def take(self):
            waiter = None
"""


def declared(*targets, oldest="2.9", needs=()):
    library = Library("driver", oldest=oldest, otherwise="its calls will not stop", needs=needs)
    return library.patches(*(adding("!", target) for target in ("driver:greet", *targets)))


@pytest.mark.parametrize("imported", ["before", "after"])
@pytest.mark.parametrize(
    ("patches", "problem"),
    [
        (declared(needs=["driver:Pool._idle", "driver:Pool.take.waiter"]), None),
        (declared(oldest="2.10.1"), None),
        (declared(oldest="2.11"), "is older than 2.11"),
        (declared("driver:Pool.give"), "has no driver:Pool.give"),
        (declared(needs=["driver:Pool._busy"]), "has no driver:Pool._busy"),
        (declared(needs=["driver:Pool.take.other"]), "has no driver:Pool.take.other"),
    ],
)
def test_a_library_is_patched_whole_or_not_at_all(write, caplog, imported, patches, problem):
    write("driver", DRIVER)
    if imported == "before":
        importlib.import_module("driver")
    with install(patches), install(patches):
        assert importlib.import_module("driver").greet() == ("you" if problem else "you!")
    warning = f"driver 2.10.1 {problem}, so its calls will not stop"
    assert caplog.messages == ([warning] if problem else [])


@pytest.mark.parametrize("module", ["pool", "renamed"])
def test_a_part_that_is_imported_later_or_never_counts_too(write, tmp_path, caplog, module):
    (tmp_path / "driver").mkdir()
    write("driver/__init__", DRIVER)
    write("driver/pool", "")
    try:
        with install(declared(f"driver.{module}:take")):
            driver = importlib.import_module("driver")
            assert driver.greet() == ("you!" if module == "pool" else "you")
            importlib.import_module("driver.pool")
            assert (driver.greet(), len(caplog.messages)) == ("you", 1)
    finally:
        del sys.modules["driver"], sys.modules["driver.pool"]


def test_every_patch_of_a_library_belongs_to_a_declaration():
    targets = [each.target for each in every_patch() if each.library is None]
    packages = {target.partition(":")[0].partition(".")[0] for target in targets}
    assert packages - sys.stdlib_module_names == set()
