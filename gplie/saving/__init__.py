"""Models to and from files that hold only data."""

from .model import load, save

__all__ = ["load", "save"]
