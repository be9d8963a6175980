"""What a worker runs: the job, its steps, and the plans that they follow."""
