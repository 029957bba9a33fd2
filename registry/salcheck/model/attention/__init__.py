"""Reads the weights of a model's attention layers, and their gradients."""
