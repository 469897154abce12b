"""From what other compilers emit to the ops that differentiation knows."""
