"""Processes: finding the launcher, joining the others, and ending a job that has stalled."""
