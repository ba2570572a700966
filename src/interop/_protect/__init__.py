"""Hand-overs and captures that the libraries make themselves. No library is named here."""
