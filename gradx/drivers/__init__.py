"""What `fit`, `sweep`, `map_trials` and `minimize` share: tracing, models, data, the step and the folders."""
