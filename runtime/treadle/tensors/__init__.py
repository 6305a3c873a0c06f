"""Tensors, the memory that they lie in, and the host's view of it."""
