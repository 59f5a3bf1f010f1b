"""Exact connected components of an image of any size.

A round has three stages: each shard's ``pieces``, the ``links`` between pieces of neighbouring
shards, and one ``merge`` that numbers the components that are kept. Hysteresis and filling holes
are rounds of their own, before that of the objects. A last stage paints the ids.
"""
