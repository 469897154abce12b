"""The check on a real GPU: `prepare` needs the compiler, and `run` only the launcher."""
