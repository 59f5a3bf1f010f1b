"""What users ask for, each a short composition of the layers below."""
