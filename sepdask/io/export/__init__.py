"""Results that are single files: tables and OME-TIFF."""
