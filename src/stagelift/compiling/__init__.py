"""`jit`: compile a function once, keep the executable, and notice when it is out of date."""
