"""Measurements, side by side with peers. Run each as `python -m benchmarks.NAME` from the checkout."""
