"""Objectives behind one interface, and their advantages, schedules and guards. Nothing here knows about ranks."""
