"""`graphsurgeon demo`. Its files count as the code of a user, so reports and pictures cite their lines."""
