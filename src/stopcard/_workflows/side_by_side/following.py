"""The block by which a group's own stop reaches the stages of its calls."""

from ..._blocks.block import JOINED, Block, current_block
from ..._tokens.token import CancellationToken


class Following:
    """Like `scope(token)`, but it lets go when it ends, and leaves interrupts to the stages inside.

    So a budget with `interrupt=False` interrupts no call.
    """

    def __init__(self, token: CancellationToken) -> None:
        self._token = token

    def __enter__(self) -> None:
        outer = current_block()
        token = CancellationToken((self._token, outer.token))
        token.check()
        self._block = Block(JOINED, token, outer, outer.boundary, interrupts=False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block.exit(error)
