"""The fused decode step: sublayers on a state pool, in few launches. `Mixer.mix` is its oracle and its fallback."""
