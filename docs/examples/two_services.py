"""Two FastAPI services under one deadline. Needs fastapi, uvicorn and stopcard[httpx].

    python docs/examples/two_services.py

The shop allows a request 2 s, and asks the warehouse, which would allow 30 s. The time left goes
along in a header, so the warehouse never works for longer than the shop will wait. If the customer
hangs up, both stop.
"""

import asyncio
import logging
import socket
import sys
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from stopcard import current_token, on_report
from stopcard.integrations.asgi import DeadlineMiddleware
from stopcard.integrations.httpx import AsyncClient

# Let a caller shorten a read, or end it by hanging up. Do so only for callers that you trust.
TRUSTING = {"header_methods": ["GET"], "disconnect_methods": ["GET"]}


def make_warehouse():
    app = FastAPI()
    app.add_middleware(DeadlineMiddleware, timeout=30, **TRUSTING)

    @app.get("/stock")
    async def stock(work: float):
        given = current_token().remaining
        await asyncio.sleep(work)  # stands for a query
        return {"in_stock": 3, "seconds_given": round(given, 2)}

    return app


def make_shop(warehouse_url):
    warehouse = AsyncClient(base_url=warehouse_url, propagate=True, trust_env=False)

    @asynccontextmanager
    async def lifespan(app):
        async with warehouse:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(DeadlineMiddleware, timeout=2, **TRUSTING)

    @app.get("/product")
    async def product(work: float = 0):
        response = await warehouse.get("/stock", params={"work": work})
        return response.raise_for_status().json()

    return app


@asynccontextmanager
async def serving(app):
    """Run `app` on a free port, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def main():
    async with (
        serving(make_warehouse()) as warehouse_url,
        serving(make_shop(warehouse_url)) as shop_url,
        AsyncClient(base_url=shop_url, trust_env=False) as customer,
    ):
        response = await customer.get("/product")
        print("quick:", response.status_code, response.text)
        response = await customer.get("/product?work=20", headers={"X-Request-Timeout": "300m"})
        print("slow, for a customer who allows 300 ms:", response.status_code, response.text)


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="  logged: %(message)s")  # with a traceback
    with on_report(lambda report: print(f"  {report.name}: {report.kind}, {report.elapsed:.2f} s")):
        asyncio.run(main())
