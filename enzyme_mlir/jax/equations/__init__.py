"""The equations that keep JAX's rules, and how our transforms ask for those."""
