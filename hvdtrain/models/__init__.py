"""Builds a network with the weights asked for."""
