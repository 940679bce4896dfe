"""What Python asks of the process: memory, threads, signals and forks."""
