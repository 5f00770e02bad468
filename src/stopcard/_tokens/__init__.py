"""Durations, clocks, tokens and sources. `node` pulls requests; `watch` pushes them.

The layers above read a token through its public names and `lowlevel`, change it through `changes`,
and hear from it through `watch`.
"""
