"""The enzyme dialect: its op views, verifier and syntax."""
