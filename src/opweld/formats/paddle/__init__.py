"""Paddle's inference models. This imports nothing, because a warm start needs only `files`."""
