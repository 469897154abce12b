"""Running the iterations of a loop around other loops in step: on vectors, or jammed."""
