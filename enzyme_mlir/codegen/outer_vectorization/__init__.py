"""Running the iterations of a loop around other loops in step, one in each lane of a vector."""
