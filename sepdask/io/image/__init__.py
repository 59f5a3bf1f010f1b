"""Images that are read in pieces: opening them, their axes, and views of them."""
