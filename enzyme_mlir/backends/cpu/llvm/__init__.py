"""Mending and annotating the conversion to the LLVM dialect."""
