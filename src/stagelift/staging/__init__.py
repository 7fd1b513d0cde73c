"""Converts functions, and decides what a converted function's calls go to."""
