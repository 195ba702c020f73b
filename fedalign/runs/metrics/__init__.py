"""What each metric is called, where it is logged, how it is written and which direction is better."""

from fedalign.runs.metrics.table import (
    BY_PATH,
    LABEL_UNITS,
    METRICS,
    SCORES,
    Metric,
    client_metrics,
    lookup,
    main_score,
    numbers,
)

__all__ = ["BY_PATH", "LABEL_UNITS", "METRICS", "SCORES", "Metric", "client_metrics", "lookup", "main_score", "numbers"]
