"""Describing and verifying outputs and models."""
