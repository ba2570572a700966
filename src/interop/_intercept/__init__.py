"""Tells listeners of the hand-overs and graph captures that the libraries make by themselves."""
