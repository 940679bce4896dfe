"""Models and operators as a header, an object file and a weights file, for programs in C."""
