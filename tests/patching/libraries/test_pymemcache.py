"""Each kind of client, and each kind of command, works again after a stop."""

from contextlib import closing

import pytest

from tests.patching.libraries.servers import MemcachedServer
from tests.patching.libraries.stops import each_stop, stopped

pymemcache = pytest.importorskip("pymemcache")

CLIENTS = {
    "plain": pymemcache.Client,
    "pooled": lambda address: pymemcache.PooledClient(address, max_pool_size=1),
    "hashing, as Django's": lambda address: pymemcache.HashClient([address]),
}
COMMANDS = {
    "get": lambda cache: cache.get("stall"),
    "set": lambda cache: cache.set("stall", 1, noreply=False),
    "incr": lambda cache: cache.incr("stall", 1),
}


@each_stop
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("client", CLIENTS)
def test_next_command_works_after_a_stop(client, command, by):
    with MemcachedServer() as server, closing(CLIENTS[client](server.address)) as cache:
        with stopped(server.wait_for_stalls, by):
            COMMANDS[command](cache)
        assert cache.get("0") == b"0,end"
