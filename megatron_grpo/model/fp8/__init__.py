"""FP8 training: delayed scaling, and the emulation of its rounding."""
