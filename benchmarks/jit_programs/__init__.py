"""The programs of bench_jit.py. A new process imports one framework, and not stagelift yet."""
