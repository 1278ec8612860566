"""Reports, tables and figures, rendered from stored records alone."""
