"""Worker processes that read PDFs and videos, so that no file can hang or crash the main process.

`pool` is the side that the main process uses. `child`, and the modules named after PDFs and videos, run in
a worker. They import neither NumPy nor Pillow, which would double the time that a worker takes to start.
"""
