"""Numbers as Prometheus's metric families."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from nvstore.metrics.traffic import Durations, Tally

Samples = Iterable[tuple[Sequence[str], float]]
"""The values of the labels, and the number."""


def gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"nvstore_{name}", help, value)


def gauges(name: str, help: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"nvstore_{name}", help, labels=labels)
    for values, number in samples:
        family.add_metric(values, number)
    return family


def counters(name: str, help: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"nvstore_{name}_total", help, labels=labels)
    for values, number in samples:
        family.add_metric(values, number)
    return family


def histograms(name: str, help: str, label: str, series: Mapping[str, Durations]) -> Metric:
    family = HistogramMetricFamily(f"nvstore_{name}_duration_seconds", help, labels=[label])
    for value, durations in series.items():
        bounds = [*map(str, durations.bounds_s), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(durations.counts), strict=True))
        family.add_metric([value], buckets, durations.total_s)
    return family


def of_requests(name: str, what: str, tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    kinds = sorted(tallies.items())
    yield histograms(name, f"How long {what} took.", "request", {k: t.durations for k, t in kinds})
    failures = [([k, error], count) for k, t in kinds for error, count in t.errors.items()]
    yield counters(f"{name}_errors", f"Failures of {what}.", ["request", "error"], failures)
    received = [([k], t.received_bytes) for k, t in kinds if t.received_bytes]
    yield counters(f"{name}_received_bytes", f"Data received in {what}.", ["request"], received)
    sent = [([k], t.sent_bytes) for k, t in kinds if t.sent_bytes]
    yield counters(f"{name}_sent_bytes", f"Data sent in {what}.", ["request"], sent)
