"""Finding parallel loops, privatizing what their iterations share, and dividing them."""
