"""Collective operations on pytrees, and the groups of devices that they span."""
