"""Training networks under equal conditions, and testing their score differences. See ``docs/compare.md``."""
