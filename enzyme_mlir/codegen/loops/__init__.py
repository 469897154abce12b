"""The loops of linalg ops on buffers."""
