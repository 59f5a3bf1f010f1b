"""The kinds of labels that can be trained on, each placed in its image."""
