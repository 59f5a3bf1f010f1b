"""Choosing a job's chunks, shards and blocks, and estimating its memory and time."""
