"""httpx clients whose requests stop on the current token.

One limit covers the pool, the connect, redirects and the body:

    with Client() as client, DeadlineBudget(2):
        client.get(url)
"""

try:
    import httpx
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the httpx extra: pip install 'stopcard[httpx]'", name=error.name
    ) from error

from ._http_clients import AsyncBody, AsyncStopping, Body, Stopping, install_patches

__all__ = ["AsyncClient", "Client"]

install_patches("httpcore")


class Client(Stopping[httpx.Request, httpx.Response], httpx.Client):
    """An `httpx.Client`, with the same options, that stops as if under `patch_blocking`.

    A stop raises `Interrupted` or `Cancelled`. A streamed body follows the token that is current
    when it is read. With `propagate=True`, each request to the first origin has the time left in
    `X-Request-Timeout`.
    """

    _body = type("Body", (Body, httpx.SyncByteStream), {})


class AsyncClient(AsyncStopping[httpx.Request, httpx.Response], httpx.AsyncClient):
    """Like `Client`, for asyncio and trio. Only a task that entered the block is interrupted."""

    _body = type("AsyncBody", (AsyncBody, httpx.AsyncByteStream), {})
