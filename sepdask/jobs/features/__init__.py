"""Writing the responses of an image to a bank."""
