"""The programs that sepdask is compared with."""
