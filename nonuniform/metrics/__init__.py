"""The event log, and a worker's timers."""
