"""Feeds opweld seeded mutations of small models and inputs. docs/untrusted-files.md explains."""
