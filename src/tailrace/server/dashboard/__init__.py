"""The page at `/`. Its files are in static/, as the browser gets them: there is no build step."""
