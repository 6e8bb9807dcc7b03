"""Each family says what is particular to it. No code outside this package branches on one."""
