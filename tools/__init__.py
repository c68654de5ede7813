"""Whatever works on runs from outside."""
