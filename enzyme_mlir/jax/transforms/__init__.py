"""Our transforms of `Code`, and the rules by which JAX asks for them."""
