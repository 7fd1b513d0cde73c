"""Stages into TensorFlow graphs, with or without XLA."""
