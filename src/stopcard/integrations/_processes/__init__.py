"""The machinery of `executors`."""
