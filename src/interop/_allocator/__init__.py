"""What spans the libraries' pools: install() and report()."""
