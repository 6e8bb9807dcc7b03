"""Scheduling, caches and sampling. One engine serves every front; a single request is a batch of one."""
