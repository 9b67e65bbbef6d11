"""From an image's file to what a model reads. The data, the engine and the trainer all go through here."""
