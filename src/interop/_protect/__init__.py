"""protect(): adds our waits and our release to the libraries' own hand-overs."""
