"""Power boost: its controller, and the daemon that restores a limit."""
