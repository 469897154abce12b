"""The stages for a `Target` with a grid, where each parallel iteration gets a thread."""
