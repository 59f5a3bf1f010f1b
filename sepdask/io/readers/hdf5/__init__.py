"""Readers for HDF5: plain datasets, and the layouts of Imaris and BigDataViewer."""
