"""The only part that starts processes and talks to peers. docs/architecture.md has the picture."""
