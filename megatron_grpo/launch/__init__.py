"""Check a job, start its ranks, and supervise them: signals, the watchdog and the folder's lock. No torch."""
