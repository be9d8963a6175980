"""Starting and replacing a host's workers, also under torchrun and Slurm, and running users' scripts in them."""
