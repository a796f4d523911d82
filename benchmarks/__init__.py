"""Benchmarks against the fastest peers. See docs/performance.md."""
