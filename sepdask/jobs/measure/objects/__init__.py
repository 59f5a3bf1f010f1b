"""Exact objects of an image of any size: connected components, or the basins of a watershed.

A round has three stages: each shard's ``pieces``, the ``links`` between pieces of different
shards, and one ``merge`` that numbers the components that are kept. Hysteresis and filling holes
are rounds of their own, before that of the objects. A last stage paints the ids and measures them.
"""
