"""Waits that a token can stop."""
