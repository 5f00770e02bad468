"""What the middleware around a whole app must know of the framework inside. It imports none."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from .request import Request, serving


def listen_to_frameworks() -> None:
    """Connect to the signals of those that are loaded. To connect again changes nothing."""
    if flask := sys.modules.get("flask"):
        flask.request_started.connect(_name_by_flasks_rule)
    if django := sys.modules.get("django.core.signals"):
        django.request_started.connect(_owe_django_an_end)
        django.request_finished.connect(_django_has_ended)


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


def _name_by_flasks_rule(app: object, **_: object) -> None:
    incoming = sys.modules["flask"].request
    if (request := serving.get()) is not None and (rule := incoming.url_rule) is not None:
        request.name_by(incoming.root_path + rule.rule)


# Django gives its database connections back on `request_finished`, which it does not send if a stop
# passes through its handler.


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


async def settle_in_a_thread(request: Request) -> None:
    """Do what the request owes to Django, in a thread of its own."""
    asgiref = sys.modules["asgiref.sync"]
    async with asgiref.ThreadSensitiveContext():
        await asgiref.sync_to_async(request.settle)()
