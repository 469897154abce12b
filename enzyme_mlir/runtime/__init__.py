"""Running compiled code: its calling convention, its native library, and calls from Python."""
