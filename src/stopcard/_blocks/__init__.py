"""The one block primitive, the current block, and the plainest policies over it."""

from .._tokens import hooks
from . import current

hooks.connect_blocks(
    current.current_token, current.note_stop, current.interrupt_again, current.wait_for
)
