"""The current token, and the blocks that change it."""
