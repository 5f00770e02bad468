"""A file for each library, which lists its `PATCHES`. What several share begins with `_`."""
