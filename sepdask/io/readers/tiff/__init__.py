"""Readers for TIFF and its dialects."""
