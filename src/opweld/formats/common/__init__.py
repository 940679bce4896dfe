"""What the front ends share: the table of translations, specialisation, and their result."""
