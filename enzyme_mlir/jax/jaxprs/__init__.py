"""Reading and changing jaxprs, before any of them is lowered."""
