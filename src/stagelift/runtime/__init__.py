"""What converted code calls: all control-flow logic, written once for every back end."""
