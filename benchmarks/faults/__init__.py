"""Jobs that are broken on purpose."""
