"""Turns the TableGen folders into Python and reference pages."""
