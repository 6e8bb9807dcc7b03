"""Sessions, devices and KV memory."""
