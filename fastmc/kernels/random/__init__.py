"""Random number streams, and sampling from distributions with them."""
