"""Running a chain of layers band by band, so that what passes between them stays in cache."""
