"""Filter banks, their separable approximation, and convolution."""
