"""Passages that the docs must have, with their numbers computed from the shipped records."""
