"""`bench --peers`: the engine beside llama.cpp and nnsight. Neither is a dependency, and each is imported on use."""

__all__ = ["comparison"]
