"""Bringing functions to the form that the transforms work on."""
