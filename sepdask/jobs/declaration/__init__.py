"""Declaring a job once, for Python, the command line, job files and the reference.

A job is a `JobSpec` in a file called spec.py under ``jobs``. Such a file must import no numerical
library at its top, as ``sepdask --help`` loads them all. See docs/architecture.md.
"""
