"""Real napari, worked with a real pointer: its speed, its memory, and the tutorial's pictures."""
