"""The implementations that are compared. Each module's `variants` runs in a cell's process.

Whatever that function does before it returns, such as imports, is neither timed nor weighed.
"""
