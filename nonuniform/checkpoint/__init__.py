"""The checkpoint format, and saving, committing and loading one."""
