"""The servers of the separated modes: where they run, with what arguments and weights, and behind which proxy."""
