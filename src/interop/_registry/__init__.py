"""The record of each library, and how to find it. No library is named here."""
