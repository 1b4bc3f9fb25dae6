"""Each wire dialect, to and from engine calls."""
