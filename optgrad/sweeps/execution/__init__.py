"""Train chunks of runs on threads, devices and hosts."""
