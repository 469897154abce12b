"""Passes on the loops of generated functions. They rely on what is true of derivatives alone."""
