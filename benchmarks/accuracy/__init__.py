"""Accuracy on real data, beside peers."""
