"""Learns a bank of filters by convolutional sparse coding."""
