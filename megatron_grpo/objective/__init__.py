"""Objectives behind one interface, and their advantages and guards. Nothing here knows about ranks."""
