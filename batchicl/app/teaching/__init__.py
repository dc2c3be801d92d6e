"""Students: small, fast models that the LM teaches, and the cascade in which the two share a file."""
