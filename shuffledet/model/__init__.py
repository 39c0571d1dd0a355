"""The networks: model files, blocks, heads and the builder that joins them."""
