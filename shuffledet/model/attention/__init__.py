"""Attention modules, one a file. Importing a file registers its module."""

from shuffledet.model.attention import shuffle

__all__ = ["shuffle"]
