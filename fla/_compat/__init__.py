"""All that exists only for other people's code: import paths, signatures and private torch names."""
