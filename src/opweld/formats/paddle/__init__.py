"""Reading Paddle's inference models."""
