"""A file for each kind of wait in the standard library, which lists its `PATCHES`."""
