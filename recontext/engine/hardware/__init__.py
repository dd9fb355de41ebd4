"""Device queries, batch limits and device-specific matmuls."""

__all__ = ["batch_limits", "devices", "upcast_matmul"]
