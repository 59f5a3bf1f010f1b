"""Job files: reading one, finding its inputs, and taking each through its steps."""
