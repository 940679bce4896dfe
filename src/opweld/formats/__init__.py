"""Model files: other people's formats, and our text form."""
