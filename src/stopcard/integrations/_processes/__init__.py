"""What only `executors`, `signals` and `subprocess` need."""
