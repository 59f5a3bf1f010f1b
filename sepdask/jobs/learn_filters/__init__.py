"""Learning a bank of filters without labels."""
