"""Parsers that convert the raw records of each dataset format to examples, and the detection of the format."""

__all__ = ["detection", "generic"]
