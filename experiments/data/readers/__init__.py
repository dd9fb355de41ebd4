"""Readers that convert files and hub datasets to raw records."""

__all__ = ["change_detector", "dispatch", "literal_parser", "raw_record"]
