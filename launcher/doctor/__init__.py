"""Finding faults before a job does: `probes` gathers facts on a node, and `findings` judges them."""
