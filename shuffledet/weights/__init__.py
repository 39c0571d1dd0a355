"""Weights on disk: our own format, the importer, and transfer between variants."""
