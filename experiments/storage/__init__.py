"""The files of a run directory: the manifest, its pins and the records. `experiments.store` is the entry point."""

__all__ = [
    "expected_records",
    "manifest",
    "migration_v1",
    "overwrite_check",
    "pins",
    "record_files",
    "run_reader",
    "run_writer",
    "settings_diff",
    "shards",
    "source_hash",
]
