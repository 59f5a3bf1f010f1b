"""Learns a dictionary of patches: workers code them, and the client updates the atoms."""
