"""`patch_blocking`: make ordinary blocking calls end when their block is stopped."""

from ._catalog import every_patch
from ._install import Installed, install
from ._stoppable import stop_everywhere

__all__ = ["Installed", "patch_blocking"]

Installed.__module__ = __name__  # so that it does not show the layout inside

_holders = 0


def patch_blocking() -> Installed:
    """Let blocks stop blocking calls, in the whole process.

        patch_blocking()  # once, at start-up

        with time_limit(2):
            urllib.request.urlopen(url).read()  # ends after two seconds

    A call raises `Interrupted` when a block's limit runs out, and `Cancelled` for any other stop.
    Outside any block nothing changes. The result has `undo()`, and is a context manager. Calls
    nest: the patches stay until the last of them is undone.
    """
    return install(every_patch(), changed=_count_holders)


def _count_holders(change: int) -> None:
    global _holders
    _holders += change
    stop_everywhere(on=_holders > 0)
