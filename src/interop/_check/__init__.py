"""`interop check`: finds races in a program that does not use interop."""
