"""Large and dynamic tensors: fusion and bufferization."""
