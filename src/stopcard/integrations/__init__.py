"""One module for each outside system. Each acts on the current token."""
