"""A loaded model, and how it codes clips, long recordings, streams and corpora."""
