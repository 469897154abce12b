"""From requests in a user's module to the functions that answer them."""
