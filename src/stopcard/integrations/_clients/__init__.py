"""How the httpx and requests integrations reach into their libraries."""
