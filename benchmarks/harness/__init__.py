"""What `make gpu-check` and `make gpu-tune` run: their scheduler, jobs and reports."""
