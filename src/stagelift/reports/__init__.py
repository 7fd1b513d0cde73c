"""What static types say about staging: `explain`, `check` and `graph`."""
