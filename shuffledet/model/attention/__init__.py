"""Attention modules, one a file. Importing a file registers its module."""

from shuffledet.model.attention import cbam, coordinate, eca, se, shuffle, simam

__all__ = ["cbam", "coordinate", "eca", "se", "shuffle", "simam"]
