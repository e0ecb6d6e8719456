"""Showing a call to people: pictures, the page, measurements and the command."""
