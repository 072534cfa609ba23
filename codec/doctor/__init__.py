"""`codec doctor`: whether this machine or cluster gives right results, before a long job depends on it."""
