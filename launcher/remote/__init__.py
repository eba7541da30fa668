"""Operating all hosts from one machine. `node` is the part that runs on the hosts."""
