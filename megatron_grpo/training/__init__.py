"""The one training loop, and what it drives. It is not named `train`, which is the public function."""
