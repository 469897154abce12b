"""Making finished code smaller or faster, without changing its values."""
