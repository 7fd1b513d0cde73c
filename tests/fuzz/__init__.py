"""A differential fuzzer: writes programs, and compares each with its staged form."""
