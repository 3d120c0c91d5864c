"""shard=True: each rank updates, and keeps the state of, its part of the parameters."""
