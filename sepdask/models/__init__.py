"""Trained models: immutable values made of arrays."""
