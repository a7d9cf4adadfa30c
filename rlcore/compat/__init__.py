"""rlcore in the terms of other frameworks. Each module is imported only by name."""
