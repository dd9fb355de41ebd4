"""Constants and descriptions of the confidence intervals. No imports, so that printing a table stays fast."""

CONFIDENCE_LEVEL = 0.95
MIN_CLUSTERS = 30
"""Below this count, a sample too often misses the rare large gains in log-probability."""

INTERVALS_CAPTION = f"95% intervals over clusters of questions; none under {MIN_CLUSTERS} clusters."


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_cluster_counts(document_count: int | None, cluster_count: int) -> str:
    """Return, for example, "2 documents and 40 clusters". `document_count` is None if records have no document id."""
    clusters = format_count(cluster_count, "cluster")
    if document_count is None:
        return clusters
    return f"{format_count(document_count, 'document')} and {clusters}"
