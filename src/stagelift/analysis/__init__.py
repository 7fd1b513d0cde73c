"""Scopes, control-flow graphs and dataflow. Analyses return side tables and never edit a tree."""
