"""The one path of a request, under Python, the command line and the server."""
