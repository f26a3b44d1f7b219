"""KV state that texts share: a tree of slots, a pool of tensors, and the passes that fill them."""
