"""A layer as its file stores it, and the builders that turn one into a spec. The dialects work with these."""
