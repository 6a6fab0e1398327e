"""Review of recorded clips: the page, its server, and the export of kept frames."""
