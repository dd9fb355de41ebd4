"""Adapters for other tools. Each needs the extra of its name."""
