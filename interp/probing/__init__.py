"""Linear probes on a cache: splits, fitting, baselines, directions and the early-exit gate."""
