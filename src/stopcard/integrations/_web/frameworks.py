"""What the middleware must know of the framework around or inside it. It loads no framework."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from typing import Any

from ..._blocks.block import current_block
from ...patching._install import Function, Library, Patch, install
from .request import RequestBoundary, serving

_LOGS_TOO = "it may log a stopped request as an error of its own"
_DROPS = "a request may get a 504 although its handler has finished"
_ANYIO, _STARLETTE = "anyio._backends._asyncio", "starlette.middleware.base"

_FLASK = Library("flask", oldest="2.2.0", otherwise=_LOGS_TOO)
_DJANGO = Library("django", oldest="4.2", otherwise=_LOGS_TOO)
_READ_BY_STOPPER = [
    Library(
        "anyio",
        oldest="4.0.0",
        otherwise=_DROPS,
        needs=[
            f"{_ANYIO}:AsyncIOBackend.run_sync_in_worker_thread.future",
            f"{_ANYIO}:TaskGroup._tasks",
        ],
    ),
    Library(
        "starlette",
        oldest="0.35.1",
        otherwise=_DROPS,
        needs=[
            f"{_STARLETTE}:BaseHTTPMiddleware.__call__.call_next",
            f"{_STARLETTE}:BaseHTTPMiddleware.__call__.task_group",
        ],
    ),
    Library(
        "asgiref",
        oldest="3.6.0",
        otherwise=_DROPS,
        needs=["asgiref.sync:SyncToAsync._thread_sensitive"],
    ),
]
LIBRARIES = [_FLASK, _DJANGO, *_READ_BY_STOPPER]


def meet_frameworks(*, in_tasks: bool) -> None:
    """Prepare for the frameworks that are loaded, and warn once of each that does not fit."""
    _install_patches()
    if signals := sys.modules.get("django.core.signals"):  # to connect again changes nothing
        signals.request_started.connect(_owe_django_an_end)
        signals.request_finished.connect(_django_has_ended)
    for library in _READ_BY_STOPPER:
        if in_tasks and library.name in sys.modules:
            _check(library)


@cache
def _check(library: Library) -> None:
    for name in library.needs:
        with suppress(ImportError):
            import_module(name.partition(":")[0])
    library.fits(is_imported=lambda module: True)


def asgi_route(scope: Mapping[str, Any]) -> str | None:
    """The template of the route that Starlette or FastAPI has chosen."""
    if (route := scope.get("route")) is None:
        return None
    if hasattr(route, "routes"):  # a mount, whose own path is in the root path by now
        template = "/{path}"
    else:  # a route of an included router does not know its prefix
        route = scope.get("fastapi", {}).get("effective_route_context") or route
        template = getattr(route, "path_format", "")
    return scope.get("root_path", "") + template if template else None


# Flask and Django log each `Exception` that leaves a view, tell error trackers, and render a page.
# Neither has a hook that keeps them from that for an `Interrupted`, or an error that wraps one.


@cache
def _install_patches() -> None:
    flask = _FLASK.patches(
        Patch("flask.app:Flask.preprocess_request", _name_by_flasks_rule),
        Patch("flask.app:Flask.handle_exception", _pass_by_flask),
    )
    django = _DJANGO.patches(
        Patch("django.core.handlers.exception:response_for_exception", _answer_for_django),
        Patch("django.core.handlers.base:log_response", _log_unless_overruled),
    )
    install([*flask, *django], aliases=False)


def _name_by_flasks_rule(original: Function) -> Function:
    def preprocess_request(*args: Any, **kwargs: Any) -> Any:
        if (request := serving.get()) is not None:
            incoming = sys.modules["flask"].request
            request.name_by(incoming.url_rule and incoming.root_path + incoming.url_rule.rule)
        return original(*args, **kwargs)

    return preprocess_request


def _pass_by_flask(original: Function) -> Function:
    def handle_exception(*args: Any, **kwargs: Any) -> Any:
        if (error := sys.exception()) is not None and _is_taken_by_a_request(error):
            raise error  # as under `PROPAGATE_EXCEPTIONS`
        return original(*args, **kwargs)

    return handle_exception


def _answer_for_django(original: Function) -> Function:
    def response_for_exception(request: Any, exc: Exception) -> Any:
        if not _is_taken_by_a_request(exc):
            return original(request, exc)
        # Only Django's other middleware sees this response. It expects one, and never an error.
        return sys.modules["django.http"].HttpResponse(status=504)

    return response_for_exception


def _log_unless_overruled(original: Function) -> Function:
    def log_response(*args: Any, **kwargs: Any) -> None:
        if (request := serving.get()) is None or not request.is_overruled():
            original(*args, **kwargs)

    return log_response


def _is_taken_by_a_request(error: BaseException) -> bool:
    around = (block.boundary for block in current_block().chain())
    return any(each.take_stop(error) for each in around if isinstance(each, RequestBoundary))


# Django gives its database connections back on `request_finished`, which it does not send if plain
# `Cancelled` passes through its handler.


def _owe_django_an_end(sender: type, scope: object = None, **_: object) -> None:
    # Behind a bridge between ASGI and WSGI, a thread's connections go on to serve other requests.
    if (request := serving.get()) is not None and request.is_in_a_task() == (scope is not None):
        connections = sys.modules["django.db"].connections.all()  # those of this thread
        request.owe(lambda: _end_django_request(sender, connections))


def _django_has_ended(**_: object) -> None:
    if (request := serving.get()) is not None:
        request.owe(None)


def _end_django_request(sender: type, connections: list[Any]) -> None:
    with ExitStack() as borrowed:
        for connection in connections:  # under ASGI, their own thread has ended
            connection.inc_thread_sharing()
            borrowed.callback(connection.dec_thread_sharing)
            sys.modules["django.db"].connections[connection.alias] = connection
        sys.modules["django.core.signals"].request_finished.send(sender=sender)


async def call_in_a_django_thread(function: Function) -> None:
    asgiref = sys.modules["asgiref.sync"]
    async with asgiref.ThreadSensitiveContext():
        await asgiref.sync_to_async(function)()
