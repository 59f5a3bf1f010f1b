"""A coarse mask of where the specimen is, made without labels."""
