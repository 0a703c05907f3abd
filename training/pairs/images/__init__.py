"""Image pairs, by retrieval, generative editing and re-rendering."""
