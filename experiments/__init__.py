"""Datasets, baselines, runs and their records, statistics, the benchmark, the report and the CLI."""

__all__ = [
    "bench_memory",
    "data",
    "figures",
    "measuring",
    "page",
    "record",
    "runner",
    "scoring",
    "ship",
    "store",
    "summary",
]
