"""A folder for each library, with a file for each feature that it serves."""
