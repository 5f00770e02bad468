"""Installs and undoes patches, for `patch_blocking` and `virtual_time` alike."""

from .declarations import Library, Patch
from .patches import Installed, install
from .site import Function

__all__ = ["Function", "Installed", "Library", "Patch", "install"]
