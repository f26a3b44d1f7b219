"""The distribution over whole outputs, under the same stages and cache as a run."""
