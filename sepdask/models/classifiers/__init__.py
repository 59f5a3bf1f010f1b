"""The classifiers that follow a model's filters."""
