"""Timings beside the peers. Each `bench_*.py` has a `run()` that yields `harness.Row`s."""
