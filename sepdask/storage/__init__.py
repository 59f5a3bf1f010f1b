"""Files by path or URL, below everything that reads or writes one."""
