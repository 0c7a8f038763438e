"""Image decoding, quality checks, file discovery and case grouping."""
