"""What is done to a program for any machine, given a `Target` that describes it."""
