"""Find what is wrong with an installation or a cluster."""
