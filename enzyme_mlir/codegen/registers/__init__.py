"""Small static tensors, as vectors."""
