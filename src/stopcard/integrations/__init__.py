"""One module for each outside system. Each acts on the current token."""

from ._web.headers import deadline_headers

__all__ = ["deadline_headers"]
