"""Readers for the formats whose libraries come with the `formats` extra."""
