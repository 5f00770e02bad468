"""Durations, clocks, tokens and sources. `node` pulls requests; `watch` pushes them."""
