"""TensorBoard and the experiment trackers, behind one interface."""
