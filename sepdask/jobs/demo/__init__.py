"""The demo, on synthetic vessels."""
