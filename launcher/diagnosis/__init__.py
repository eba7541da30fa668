"""Conclusions from what a trainer printed and what its processes did. Nothing here touches the world."""
