"""Scores of a prediction of any size, from histograms that add up over blocks."""
