"""Sampling, and the learners that run on the samples."""
