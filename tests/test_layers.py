"""The shape of the package: which way its imports point, and what its public names show."""

import ast
import copy
import graphlib
import importlib
import inspect
import pickle
import typing
from importlib.util import resolve_name
from pathlib import Path

import pytest

import stopcard
from tests.programs import run_program

# From the bottom up. "" is `stopcard/__init__.py`, which gathers the public names below it.
LAYERS = ["_tokens", "_tasks", "_blocks", "_waits", "_workflows", "_django_threads", ""]
LAYERS += ["patching", "integrations", "testing"]


def read_modules(root):
    """For each module under the package at `root`: the package that it is in, and its source."""
    modules = {}
    for path in root.rglob("*.py"):
        package = ".".join(("stopcard", *path.parent.relative_to(root).parts))
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        modules[name] = package, path.read_text(encoding="utf-8")
    return modules


def imports_of(modules):
    """Every import counts, be it in a function or under `TYPE_CHECKING`."""
    graph = {}
    for name, (package, source) in modules.items():
        found = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                members = (f"{base}.{alias.name}" for alias in node.names)
                found.update(each if each in modules else base for each in members)
        graph[name] = found & modules.keys()
    return graph


def upward(graph):
    def height(name):
        return LAYERS.index(f"{name}.".split(".")[1])

    return [(name, to) for name in graph for to in graph[name] if height(to) > height(name)]


def circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


MODULES = read_modules(Path(stopcard.__file__).parent)
PUBLIC_MODULES = sorted(name for name in MODULES if "._" not in name)


def test_imports_point_down_and_make_no_circle():
    graph = imports_of(MODULES)
    assert "stopcard._blocks.block" in graph["stopcard._workflows.boundary"]
    assert (upward(graph), circle(graph)) == ([], None)


@pytest.mark.parametrize(
    "line",
    [
        "import stopcard._waits.high",
        "from .._waits import high",
        "if TYPE_CHECKING:\n    from .._waits.high import name",
        "def later():\n    from stopcard._waits.high import name",
    ],
)
def test_an_import_that_points_up_is_found_however_it_is_written(line):
    low, high = "stopcard._tokens.low", "stopcard._waits.high"
    graph = imports_of(
        {low: ("stopcard._tokens", line), high: ("stopcard._waits", "from .._tokens import low")}
    )
    assert (upward(graph), set(circle(graph))) == ([(low, high)], {low, high})


def test_importing_loads_nothing_heavy_starts_no_thread_and_patches_nothing():
    printed = run_program("""
        import _thread, builtins, os, queue, select, selectors, signal, socket, subprocess, sys
        import threading, time, warnings

        def state():
            owners = [_thread, builtins, os, queue, select, selectors, socket, subprocess, time]
            owners += [threading, threading.Thread, threading.Condition, socket.socket, sys]
            found = {(each, name): value for each in owners for name, value in vars(each).items()}
            found |= {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
            hooks = [*sys.meta_path, *sys.path_hooks, *warnings.filters]
            return found | dict(enumerate([sys.gettrace(), sys.getprofile(), *hooks], start=100))

        modules, before = set(sys.modules), state()
        import stopcard
        print([key for key, value in state().items() if value is not before.get(key)])
        with stopcard.DeadlineBudget(5) as budget, budget.stage("a", limit=1):
            with stopcard.time_limit(1), stopcard.commit(grace=1):
                stopcard.check()
        loaded = {name.split(".")[0] for name in set(sys.modules) - modules}
        loaded -= {"_missing_stdlib_info"}  # the standard library's own, which it does not list
        print(loaded - sys.stdlib_module_names, {"asyncio", "logging"} & set(sys.modules))
        print(len(sys._current_frames()), _thread._count())
    """)
    assert printed.splitlines() == ["[]", "{'stopcard'} set()", "1 0"]


def public_values(module_name):
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name.startswith("stopcard"):
            raise
        pytest.skip(f"needs {error.name}")
    return [getattr(module, name) for name in module.__all__]


def functions_of(value):
    """`value`, and for a class its public and special methods that stopcard has written."""
    if not isinstance(value, type):
        return [value] if inspect.isfunction(value) else []
    found = []
    for name in dir(value):
        member = inspect.getattr_static(value, name, None)
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_ours = inspect.isfunction(member) and member.__module__.startswith("stopcard")
        is_special = name.endswith("__") and not name.startswith("__annotate")  # the compiler's
        if is_ours and (is_special or not name.startswith("_")):
            found.append(member)
    return [value, *found]


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_annotations_can_be_read_at_run_time_and_show_no_private_parameter(module):
    for value in public_values(module):
        for function in functions_of(value):
            if isinstance(function, type):
                if all(base.__module__.startswith("stopcard") for base in function.__mro__[:-1]):
                    typing.get_type_hints(function)
                continue
            assert "return" in typing.get_type_hints(function), function
            private = [name for name in inspect.signature(function).parameters if name[0] == "_"]
            assert not private, function


def results_of_a_stop():
    def workflow(budget):
        with stopcard.commit(grace=1):
            pass
        with budget.stage("wait"):
            stopcard.sleep(9)

    report = stopcard.DeadlineBudget(2, name="job").run(workflow)
    with pytest.raises(stopcard.DeadlineExceeded) as expiry:
        report.unwrap()
    with pytest.raises(stopcard.Cancelled) as stop:
        stopcard.CancellationSource(timeout=0).token.check()
    return {
        "report": report,
        "kind": report.kind,
        "record": report.stages[0],
        "expiry": expiry.value,
        "stop": stop.value,
    }


@pytest.mark.parametrize("name", ["report", "kind", "record", "expiry", "stop"])
def test_a_stored_result_does_not_depend_on_the_layout_inside(auto_clock, name):
    value = results_of_a_stop()[name]
    stored = pickle.dumps(value, protocol=0)
    assert b"stopcard._" not in stored
    for clone in pickle.loads(stored), copy.copy(value):
        assert (type(clone), repr(clone)) == (type(value), repr(value))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_classes_pickle_under_public_names(module):
    classes = [value for value in public_values(module) if isinstance(value, type)]
    assert [each for each in classes if each.__module__ not in PUBLIC_MODULES] == []
    assert pickle.loads(pickle.dumps(classes)) == classes
