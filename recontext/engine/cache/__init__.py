"""The KV cache, shared suffixes, recurrent state, and their serialization."""

__all__ = ["annotated_tokens", "copy_slots", "kv_cache", "prefix_tree", "recurrent_state", "rotary", "serialization"]
