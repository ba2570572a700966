"""What an op is, and how its body is called. Each library's way of calling one builds on it."""
