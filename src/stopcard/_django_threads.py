"""Django opens connections for each thread, but closes only a request's. A pool would run dry.

This is outside `patching`, since `all_of` and `first_of` need it without the patch too.
"""

import sys

from ._blocks.time_limit import time_limit


def close_connections() -> None:
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is not None and sys.modules["django.conf"].settings.configured:
        with time_limit(1):
            connections.close_all()
