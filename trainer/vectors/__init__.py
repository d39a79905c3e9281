"""Learned node vectors. Each rank holds, updates and stores those of the nodes that it owns, and no others."""
