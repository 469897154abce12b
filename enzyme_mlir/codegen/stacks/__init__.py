"""The layout of stacks, which tapes of unknown length are."""
