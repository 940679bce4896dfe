"""What the compiler tells a user: progress, the report, and profiles."""
