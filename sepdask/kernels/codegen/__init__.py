"""Vector code generation, compilation and its cache."""
