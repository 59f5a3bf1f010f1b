"""Plans, many blocks and slow storage."""
