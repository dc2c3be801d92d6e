"""Topics: groups of like texts, and the search for those that no class fits."""
