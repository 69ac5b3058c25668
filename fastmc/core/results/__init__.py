"""The immutable result classes that the public functions return."""
