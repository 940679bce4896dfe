"""Recurrent layers, with all their steps in one kernel."""
