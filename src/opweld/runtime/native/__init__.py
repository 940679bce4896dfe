"""The parts of the runtime that are written in the DSL, and compiled with every program."""
