"""httpx2 clients whose requests stop on the current token.

SDKs that are built on httpx2 take them:

    with Anthropic(http_client=Client()) as sdk, DeadlineBudget(20):
        sdk.messages.create(...)
"""

try:
    import httpx2
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the httpx2 extra: pip install 'stopcard[httpx2]'", name=error.name
    ) from error

from ._http_clients import AsyncBody, AsyncStopping, Body, Stopping, install_patches

__all__ = ["AsyncClient", "Client"]

install_patches("httpcore")


class Client(Stopping[httpx2.Request, httpx2.Response], httpx2.Client):
    """An `httpx2.Client` that stops on the current token, like `integrations.httpx.Client`."""

    _body = type("Body", (Body, httpx2.SyncByteStream), {})


class AsyncClient(AsyncStopping[httpx2.Request, httpx2.Response], httpx2.AsyncClient):
    """Like `Client`, for asyncio and trio. Only a task that entered the block is interrupted."""

    _body = type("AsyncBody", (AsyncBody, httpx2.AsyncByteStream), {})
