"""Compiled programs and what they need to run. Only `native` imports the DSL."""
